description: "Swin-S from ImageNet-22K weights onto ImageNet (the paper's Table 11)"
arch: swin_small_patch4_window7_224.ms_in22k
pretrained: true
crop_pct: 0.875
epochs: 30
batch_size: 2048
# All three rates are for a batch of 512: 8e-5, 8e-8 and 8e-7 at 2048.
learning_rate: 2e-5
warmup_rate: 2e-8
final_rate: 2e-7
rate_batch: 512
scale_all_rates: true
warmup_epochs: 5
weight_decay: 1e-8
clip_gradient: 5
drop_path: 0.2
augment: crop
rand_augment: rand-m9-mstd0.5-inc1
erasing: 0.25
mixup: 0.8
cutmix: 1.0
smoothing: 0.1
eta: 0.1
