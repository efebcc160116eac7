description: noisy-labels with the best η and γ for Food-101N
base: noisy-labels
eta: 1
mask_ratio: 0.5
