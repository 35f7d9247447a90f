# A course project: frozen VGG16 and a small head for CIFAR-10.
# Published: over 92% (suspect)
# Expected: about 78% from 100 images per class
# Data: facecli data get cifar10
# Run: facecli init cifar10-vgg16 --recipe cifar10-vgg16 --data cifar10 && cd cifar10-vgg16 && dvc repro
#
# The study states no input size: try --set models.net.size=N, from 32 to 224. Its figure may be
# per-output accuracy, where always predicting 0 scores 90%. These are torchvision's VGG16
# weights with their own scaling, not the BGR ones of keras.applications.
preprocess:
  size: 32
  validation: 0.1
  near_duplicates: false
models:
  net:
    backbone: vgg16
    size: 128
    pooling: average
    layers:
      - {batch_norm: true}
      - {dense: 256}
      - {dropout: 0.06}
    epochs: 20
    batch_size: 128
    learning_rate: 0.001
    weight_decay: 0
    schedule: constant
    warmup: 0
    balance_classes: false
    keep: last
