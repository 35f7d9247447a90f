# Topor (2017): more dropout and Adam for CIFAR-10.
# Published: 77.5%
# Expected: about 78%
# Data: facecli data get cifar10
# Run: facecli init cifar10-v3 --recipe cifar10-v3 --data cifar10 && cd cifar10-v3 && dvc repro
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
      - {dense: 512}
      - {dropout: 0.4}
      - {dense: 256}
      - {dropout: 0.4}
    steps: 50000
    batch_size: 64
    learning_rate: 0.0001
    weight_decay: 0
    schedule: constant
    warmup: 0
    balance_classes: false
    keep: last
