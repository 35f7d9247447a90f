# lfw-fast's network on CASIA-WebFace's first 50,000 colour images.
# Expected: not measured
# Data: CASIA-WebFace is distributed by permission only.
# Run: facecli init casia-fast --recipe casia-fast --data CASIA-WebFace && cd casia-fast && dvc repro
#
# It has not been run on CASIA-WebFace: its settings were chosen on LFW.
preprocess:
  colour_only: true
  quota: 50000
  crop: [0.2, 0.2, 0.8, 0.8]
  size: 64
  validation: 0.02
  test: 0.2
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
    epochs: 30
    batch_size: 128
    optimizer: muon
    learning_rate: 0.01
    weight_decay: 0.1
    schedule: linear
    label_smoothing: 0.1
    keep: last
