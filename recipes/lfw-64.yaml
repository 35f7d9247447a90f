# Topor (2017): LFW's 34 people with 30 images or more.
# Published: 79.1%
# Expected: about 81%
# Data: facecli data get lfw
# Run: facecli init lfw-64 --recipe lfw-64 --data lfw && cd lfw-64 && dvc repro
preprocess:
  min_per_class: 30
  crop: [0.244, 0.244, 0.756, 0.756] # rows and columns 61 to 188 of 250
  size: 64
  validation: 0.05
  test: 0.25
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
      - {conv: 64}
      - {conv: 64}
      - {pool: 2}
      - {dense: 1024}
      - {dropout: 0.2}
    steps: 10000
    epoch_steps: 200
    batch_size: 64
    optimizer: adagrad
    learning_rate: 0.001
    weight_decay: 0
    schedule: constant
    warmup: 0
    balance_classes: false
    keep: last
