# The four Pascal VOC classes with the default recipe's frozen backbones.
# Expected: about 98%
# Data: facecli data get voc2007-test
# Run: facecli init voc-transfer --recipe voc-transfer --data voc2007-test && cd voc-transfer && dvc repro
preprocess:
  classes: [person, dog, cat, car]
  max_per_class: 500
  size: 224
  validation: 0.1
  test: 0.2
  near_duplicates: resized
