# Topor (2017): CASIA-WebFace's first 50,000 colour images.
# Published: 40.29%
# Expected: not measured
# Data: CASIA-WebFace is distributed by permission only.
# Run: facecli init casia-64 --recipe casia-64 --data CASIA-WebFace && cd casia-64 && dvc repro
preprocess:
  colour_only: true
  quota: 50000
  size: 64
  validation: 0.02
  test: 0.2
  near_duplicates: resized
models:
  net:
    scaling: raw
    layers:
      - {conv: 32, kernel: 5}
      - {conv: 32, kernel: 5}
      - {pool: 2}
      - {conv: 64}
      - {conv: 64}
      - {pool: 2}
      - {conv: 96}
      - {conv: 96}
      - {pool: 2}
      - {conv: 128}
      - {conv: 128}
      - {dense: 1024}
      - {dropout: 0.4}
    steps: 7000
    batch_size: 128
    optimizer: adagrad
    learning_rate: 0.01
    weight_decay: 0
    schedule: constant
    warmup: 0
    balance_classes: false
    keep: last
