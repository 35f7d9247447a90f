# Topor (2017): casia-64's frozen hidden layers, with a new output for LFW's 34 people.
# Published: failed
# Expected: not measured
# Data: facecli data get lfw
# Run: facecli init casia-to-lfw --recipe casia-to-lfw --data lfw && cd casia-to-lfw && dvc repro
#
# Run casia-64 first, in the same directory, and compare the result with lfw-64's. For the other
# pair, add: --set models.net.backbone=casia-32 --set preprocess.min_per_class=14
# --set preprocess.size=32 --set models.net.layers.0.dropout=0.5 --set models.net.steps=10200
# --set models.net.optimizer=adamw --set models.net.learning_rate=0.0001
preprocess:
  min_per_class: 30
  crop: [0.244, 0.244, 0.756, 0.756] # rows and columns 61 to 188 of 250
  size: 64
  validation: 0.05
  test: 0.25
  near_duplicates: resized
models:
  net:
    backbone: casia-64
    layers:
      - {dropout: 0.4}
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
