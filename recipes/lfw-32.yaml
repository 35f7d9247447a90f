# Topor (2017): LFW's 106 people with 14 images or more.
# Published: 71.3%
# Expected: about 72%
# Data: facecli data get lfw
# Run: facecli init lfw-32 --recipe lfw-32 --data lfw && cd lfw-32 && dvc repro
preprocess:
  min_per_class: 14
  crop: [0.244, 0.244, 0.756, 0.756] # rows and columns 61 to 188 of 250
  size: 32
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
      - {dropout: 0.25}
      - {conv: 64}
      - {conv: 64}
      - {pool: 2}
      - {dropout: 0.25}
      - {dense: 1024}
      - {dropout: 0.4}
      - {dense: 512}
      - {dropout: 0.4}
    steps: 10200
    epoch_steps: 200
    batch_size: 64
    learning_rate: 0.0001
    weight_decay: 0
    schedule: constant
    warmup: 0
    balance_classes: false
    keep: last
