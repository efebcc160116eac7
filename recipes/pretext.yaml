description: "The jigsaw task alone, before fine-tuning (the paper's Table 8)"
base: noisy-labels
objective: pretext
steps: 200000
