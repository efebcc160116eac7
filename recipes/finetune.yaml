description: Pretrained DeiT-S with a new head, for a folder of one's own photographs
arch: deit-small
pretrained: true
epochs: 10
batch_size: 32
learning_rate: 5e-5
# The heads start from nothing, so they need larger steps than the backbone can bear.
head_rate_factor: 20
warmup_share: 0.1
drop_path: 0.1
clip_gradient: 1
augment: crop
smallest_crop: 0.35
