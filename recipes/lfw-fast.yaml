# LFW's 34 people from scratch: BatchNorm, residual blocks, augmentation and Muon.
# Expected: about 95%
# Data: facecli data get lfw
# Run: facecli init lfw-fast --recipe lfw-fast --data lfw && cd lfw-fast && dvc repro
preprocess:
  min_per_class: 30
  crop: [0.244, 0.244, 0.756, 0.756] # rows and columns 61 to 188 of 250
  size: 64
  validation: 0.1
  test: 0.25
  near_duplicates: resized
models:
  net:
    size: 48
    layers:
      - {conv: 32, batch_norm: true}
      - {pool: 2}
      - {conv: 48, batch_norm: true}
      - {pool: 2}
      - residual: [{conv: 48, batch_norm: true}, {conv: 48, batch_norm: true}]
      - {conv: 96, batch_norm: true}
      - {pool: 2}
      - residual: [{conv: 96, batch_norm: true}, {conv: 96, batch_norm: true}]
      - {conv: 192, batch_norm: true}
      - {dropout: 0.2}
      - {dense: 256, batch_norm: true}
    augment:
      {flip: true, rotate: 10, zoom: 0.1, shift: 0.08, brightness: 0.1, contrast: 0.2, cutout: 0.25}
    epochs: 40
    batch_size: 64
    optimizer: muon
    learning_rate: 0.01
    weight_decay: 0.1
    schedule: linear
    label_smoothing: 0.1
    keep: last
