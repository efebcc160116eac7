description: "DeiT-S on ImageNet from scratch (the paper's Table 1)"
arch: deit-small
crop_pct: 0.875
epochs: 300
batch_size: 1024
# The rate is for a batch of 512, and grows with the batch: 1e-3 at 1024.
learning_rate: 5e-4
rate_batch: 512
warmup_epochs: 5
warmup_rate: 1e-6
final_rate: 1e-5
schedule: epoch
weight_decay: 0.05
drop_path: 0.1
ema_decay: 0.99996
augment: crop
rand_augment: rand-m9-mstd0.5-inc1
erasing: 0.25
repeats: 3
mixup: 0.8
cutmix: 1.0
smoothing: 0.1
eta: 0.1
mask_ratio: 0.5
