description: "Segmenter on ADE20K, for `robustvit segment train` (the paper's Table 9)"
objective: segmentation
arch: deit-small
pretrained: true
input_size: 512
drop_path: 0.1
epochs: 64
batch_size: 8
optimizer: sgd
learning_rate: 1e-3
final_rate: 1e-5
rate_curve: polynomial
weight_decay: 0
smoothing: 0
