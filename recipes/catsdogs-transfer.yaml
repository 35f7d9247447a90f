# Kaggle's cats and dogs with the default recipe's frozen backbones.
# Expected: over 99% from 2,000 images
# Data: facecli data get catsdogs
# Run: facecli init catsdogs-transfer --recipe catsdogs-transfer --data catsdogs && cd catsdogs-transfer && dvc repro
#
# Feature extraction dominates the run time. For a subset, add --set preprocess.max_per_class=N.
preprocess:
  size: 224
  validation: 0.1
  test: 0.4
  near_duplicates: resized
