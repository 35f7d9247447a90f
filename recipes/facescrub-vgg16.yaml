# A course assignment: six FaceScrub actors from VGG16's fourth or fifth block.
# Published: none
# Expected: about 80% from 327 faces
# Data: FaceScrub's lists are available on request: run `facecli data get facescrub`.
# Run: facecli init facescrub-vgg16 --recipe facescrub-vgg16 --data facescrub && cd facescrub-vgg16 && dvc repro
#
# The assignment leaves the width, the split and the training open: these are our choice.
# `facecli sweep` runs its search over dropout, depth and width.
preprocess:
  classes:
    - Lorraine Bracco
    - Gerard Butler
    - Peri Gilpin
    - Angie Harmon
    - Daniel Radcliffe
    - Michael Vartan
  size: 224
  near_duplicates: resized
models:
  block4:
    <<: &head
      backbone: vgg16
      pooling: flatten
      layers: [{dense: 512}]
      epochs: 20
      batch_size: 128
      learning_rate: 0.001
      weight_decay: 0
      schedule: constant
      warmup: 0
      balance_classes: false
      keep: best
    backbone_output: block4_pool
  block5:
    <<: *head
    backbone_output: block5_pool
sweep:
  candidate: block5
  method: grid
  space:
    hidden_dropout: [0, 0.25, 0.5]
    hidden_layers: [1, 2, 3]
    hidden_width: [32, 128, 512]
select:
  tie_margin: 0.05
