# CIFAR-10 with the default recipe's frozen backbones.
# Expected: about 97% from 200 images per class
# Data: facecli data get cifar10
# Run: facecli init cifar10-transfer --recipe cifar10-transfer --data cifar10 && cd cifar10-transfer && dvc repro
#
# Feature extraction dominates the run time. For a subset, add --set preprocess.max_per_class=N.
preprocess:
  size: 32
  validation: 0.05
  near_duplicates: false
