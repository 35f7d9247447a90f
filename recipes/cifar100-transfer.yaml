# CIFAR-100 with the default recipe's frozen backbones.
# Expected: about 82% from 10 images per class
# Data: facecli data get cifar100
# Run: facecli init cifar100-transfer --recipe cifar100-transfer --data cifar100 && cd cifar100-transfer && dvc repro
#
# Feature extraction dominates the run time. For a subset, add --set preprocess.max_per_class=N.
preprocess:
  size: 32
  validation: 0.05
  near_duplicates: false
