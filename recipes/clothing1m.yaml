description: noisy-labels with the best η and γ for Clothing1M, on its balanced subset
base: noisy-labels
balance_classes: true
eta: 2
mask_ratio: 0.1
