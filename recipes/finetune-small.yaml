description: Pretrained DeiT-S, for under 10,000 images of up to 64 pixels a side
base: finetune
grid: 8
augment: shift
max_shift: 0.0625
