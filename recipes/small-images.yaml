description: A small ViT from scratch, for many images of up to 64 pixels a side
arch: small-vit
grid: 8
embed_dim: 128
depth: 4
num_heads: 4
mlp_ratio: 2
pooling: average
weight_init: mimetic
epochs: 12
min_steps: 500
batch_size: 256
optimizer: muon
learning_rate: 7e-3
weight_decay: 0.3
betas: [0.9, 0.95]
rate_curve: linear
warmup_share: 0.05
augment: shift
max_shift: 0.0625
alternate_flips: true
eta: 0.5
mask_ratio: 0.5
