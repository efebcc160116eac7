description: "Stage 2 of Nested Co-teaching, from two --init checkpoints (the paper's Table 3)"
base: clothing1m
objective: co-teaching
jigsaw: true
steps: 50000
batch_size: 96
learning_rate: 5e-5
final_rate: 1e-5
warmup_steps: 0
validate_every: 1000
eta: 1
mask_ratio: 0.75
# The authors' sources say 0.6, 0.3 and 0.2. Their best checkpoint's name says 0.2.
forget_rate: 0.2
