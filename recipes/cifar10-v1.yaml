# Topor (2017): the first network for CIFAR-10.
# Published: 63.5%
# Expected: about 65%
# Data: facecli data get cifar10
# Run: facecli init cifar10-v1 --recipe cifar10-v1 --data cifar10 && cd cifar10-v1 && dvc repro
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
      - {conv: 64}
      - {conv: 64}
      - {pool: 2}
      - {dense: 1024}
      - {dropout: 0.2}
    steps: 20000
    batch_size: 64
    optimizer: sgd
    momentum: 0
    learning_rate: 0.001
    weight_decay: 0
    schedule: constant
    warmup: 0
    balance_classes: false
    keep: last
