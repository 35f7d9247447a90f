# All 20 Pascal VOC classes, with several labels per image, from frozen SigLIP 2 features.
# Expected: about 94% mean average precision
# Data: facecli data get voc2007-trainval
# Run: facecli init voc-multilabel --recipe voc-multilabel --data voc2007-trainval && cd voc-multilabel && dvc repro
preprocess:
  multi_label: true
  size: 224
  validation: 0.1
  test: 0.25
  near_duplicates: resized
models:
  siglip2:
    backbone: siglip2_base
    classifier: logistic
