description: A small ViT from scratch, for images of up to 64 pixels a side
arch: small-vit
grid: 4
embed_dim: 96
depth: 4
num_heads: 4
mlp_ratio: 2
positions: sincos
weight_init: xavier
epochs: 30
batch_size: 128
learning_rate: 2e-3
warmup_share: 0.05
clip_gradient: 1
augment: shift
eta: 0.5
mask_ratio: 0.5
