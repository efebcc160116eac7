description: "DeiT-Ti on ImageNet from scratch (the paper's Table 1)"
base: imagenet-small
arch: deit-tiny
