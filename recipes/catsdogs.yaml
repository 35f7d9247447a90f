# Domingo (2019): four convolutions for Kaggle's cats and dogs.
# Published: 90.1%
# Expected: not measured in full
# Data: facecli data get catsdogs
# Run: facecli init catsdogs --recipe catsdogs --data catsdogs && cd catsdogs && dvc repro
#
# The published figure is for validation. Its 97.03% is for a test set that very probably overlaps
# the training images, so here half of the 5,000 held-out images are the test split.
preprocess:
  size: 224
  validation: 0.1
  test: 0.1
  near_duplicates: resized
models:
  net:
    scaling: unit
    layers:
      - {conv: 32, padding: valid}
      - {pool: 3, stride: 2}
      - {conv: 64, padding: valid}
      - {pool: 3, stride: 2}
      - {conv: 128, padding: valid}
      - {pool: 3, stride: 2}
      - {conv: 128, padding: valid}
      - {pool: 3, stride: 2}
      - {dropout: 0.5}
      - {dense: 512}
    classifier: sigmoid
    augment: {rotate: 15, shear: 0.1, zoom: 0.2, shift: 0.1, flip: true}
    epochs: 53 # where the author stopped it
    batch_size: 128
    optimizer: sgd
    momentum: 0.9
    learning_rate: 0.01
    weight_decay: 0
    schedule: inverse_time
    rate_decay: 0.0005
    warmup: 0
    plateau: {patience: 5, factor: 0.1, floor: 0.0001}
    patience: 10 # approximates the study's "stop when the losses diverge"
    stop_below: 0.1
    balance_classes: false
    keep: best
