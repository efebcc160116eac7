description: noisy-labels with the best η and γ for Animal-10N
base: noisy-labels
eta: 2
mask_ratio: 0.2
