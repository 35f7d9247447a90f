# Topor (2017): CIFAR-100's fine classes.
# Published: 47%
# Expected: about 45%
# Data: facecli data get cifar100
# Run: facecli init cifar100 --recipe cifar100 --data cifar100 && cd cifar100 && dvc repro
#
# The study's script omitted 5% of the test images, so its model probably scored 49.5%.
preprocess:
  size: 32
  validation: 0.02
  near_duplicates: false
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
    steps: 65000
    batch_size: 64
    learning_rate: 0.0001
    weight_decay: 0
    schedule: constant
    warmup: 0
    balance_classes: false
    keep: last
