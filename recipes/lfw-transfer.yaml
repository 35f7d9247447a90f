# LFW's 34 people from five images each: from scratch, and from lfw-pretrain.
# Expected: about 51% from scratch, 66% transferred
# Data: facecli data get lfw
# Run: facecli init lfw-transfer --recipe lfw-transfer --data lfw && cd lfw-transfer && dvc repro
#
# Run lfw-pretrain first, in the same directory. Its data excludes these 34 people.
preprocess:
  min_per_class: 30
  max_per_class: 30
  crop: [0.244, 0.244, 0.756, 0.756] # rows and columns 61 to 188 of 250
  size: 64
  validation: 0.33
  test: 0.5
  near_duplicates: resized
models:
  scratch:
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
    epochs: 100
    batch_size: 64
    optimizer: muon
    learning_rate: 0.01
    weight_decay: 0.1
    schedule: linear
    label_smoothing: 0.1
    keep: last
  frozen:
    backbone: lfw-pretrain
    epochs: 100
  fine-tuned:
    backbone: lfw-pretrain
    fine_tune: true
    augment:
      {flip: true, rotate: 10, zoom: 0.1, shift: 0.08, brightness: 0.1, contrast: 0.2, cutout: 0.25}
    epochs: 60
    learning_rate: 0.003
    fine_tune_rate: 0.0003
    label_smoothing: 0.1
    keep: last
select:
  tie_margin: 0.05
