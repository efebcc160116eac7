description: Pretrained DeiT-S with a new head, for a folder of one's own photographs
arch: deit-small
pretrained: true
epochs: 10
min_steps: 200
batch_size: 32
learning_rate: 1e-4
# The heads start from nothing, so they need larger steps than the backbone can bear.
head_rate_factor: 10
warmup_share: 0.1
drop_path: 0.1
clip_gradient: 1
augment: crop
smallest_crop: 0.35
# With a few dozen validation images, a lead of one or two is luck.
tie_images: 2
# At the 0.1 of the paper's long runs, the jigsaw head stays at chance in a short one.
eta: 1
