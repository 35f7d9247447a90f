# CIFAR-10 from scratch in minutes: BatchNorm, a residual block, augmentation and Muon.
# Expected: about 90%
# Data: facecli data get cifar10
# Run: facecli init cifar10-fast --recipe cifar10-fast --data cifar10 && cd cifar10-fast && dvc repro
preprocess:
  size: 32
  validation: 0.05
  near_duplicates: false
models:
  net:
    layers:
      - {conv: 32, batch_norm: true}
      - {conv: 48, batch_norm: true}
      - {pool: 2}
      - {conv: 96, batch_norm: true}
      - {pool: 2}
      - residual: [{conv: 96, batch_norm: true}, {conv: 96, batch_norm: true}]
      - {conv: 192, batch_norm: true}
      - {pool: 2}
      - {conv: 192, batch_norm: true}
      - {global_pool: average}
    augment: {flip: true, shift: 0.07}
    epochs: 8
    batch_size: 128
    optimizer: muon
    learning_rate: 0.01
    weight_decay: 0.05
    schedule: linear
    label_smoothing: 0.1
    keep: last
