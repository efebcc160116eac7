description: "ViT-S/16 from scratch on noisy labels (the paper's Tables 2 and 3)"
arch: deit-small
crop_pct: 0.875
positions: sincos
weight_init: xavier
steps: 400000
batch_size: 128
learning_rate: 1e-3
warmup_steps: 20000
warmup_rate: 0
final_rate: 1e-6
betas: [0.9, 0.95]
weight_decay: 0.05
decay_everything: true
augment: crop
rand_augment: rand-m9-mstd0.5-inc1
erasing: 0.25
mixup: 0.8
cutmix: 1.0
smoothing: 0.1
validate_every: 10000
mixed_precision: false
eta: 1
mask_ratio: 0.5
