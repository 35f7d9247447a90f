# Hernandez (2018): three networks for four Pascal VOC classes, at 128 pixels.
# Published: m0 52%, m1 69%, m2 64%
# Expected: about m0 49%, m1 59%, m2 55%, measured on trainval with batch size 16
# Data: facecli data get voc2007-test
# Run: facecli init voc-128 --recipe voc-128 --data voc2007-test && cd voc-128 && dvc repro
#
# The study has no test split: its figures are the mean validation accuracy of the last four
# epochs. The batch size, steps per epoch and dropout rates are those of the author's final script.
preprocess:
  classes: [person, dog, cat, car]
  max_per_class: 500
  size: 128
  validation: 0.2
  test: 0
  near_duplicates: resized
models:
  m0:
    <<: &training
      scaling: unit
      augment: {rotate: 50, shift: 0.2, shear: 0.2, zoom: 0.2, flip: true, flip_vertical: true}
      epochs: 80
      epoch_steps: 125
      batch_size: 32
      learning_rate: 0.001
      weight_decay: 0
      schedule: constant
      warmup: 0
      balance_classes: false
      keep: last
    layers:
      - {conv: 32, padding: valid}
      - {pool: 2}
  m1:
    <<: *training
    layers:
      - {conv: 32, padding: valid}
      - {pool: 2}
      - {conv: 32, padding: valid}
      - {pool: 2}
      - {conv: 64, padding: valid}
      - {pool: 2}
      - {dense: 64}
      - {dropout: 0.5}
  m2:
    <<: *training
    layers:
      - {conv: 32}
      - {conv: 32, padding: valid}
      - {pool: 2}
      - {dropout: 0.25}
      - {conv: 64}
      - {conv: 64, padding: valid}
      - {pool: 2}
      - {dropout: 0.25}
      - {conv: 64}
      - {conv: 64, padding: valid}
      - {pool: 2}
      - {dropout: 0.25}
      - {dense: 512}
      - {dropout: 0.5}
select:
  tie_margin: 0.05
