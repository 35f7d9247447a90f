# Topor (2017): CASIA-WebFace's first 100,000 colour images.
# Published: 40%
# Expected: not measured
# Data: CASIA-WebFace is distributed by permission only.
# Run: facecli init casia-32 --recipe casia-32 --data CASIA-WebFace && cd casia-32 && dvc repro
preprocess:
  colour_only: true
  quota: 100000
  size: 32
  validation: 0.02
  test: 0.25
  near_duplicates: resized
models:
  net:
    scaling: raw
    layers:
      - {conv: 48}
      - {conv: 48}
      - {pool: 2}
      - {conv: 96}
      - {conv: 96}
      - {pool: 2}
      - {dropout: 0.25}
      - {conv: 192}
      - {conv: 192}
      - {dense: 1024}
      - {dropout: 0.5}
    steps: 17000
    batch_size: 128
    optimizer: adagrad
    learning_rate: 0.01
    weight_decay: 0
    schedule: constant
    warmup: 0
    balance_classes: false
    keep: last
