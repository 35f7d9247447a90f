# A course assignment: one hidden layer on the grayscale pixels of six FaceScrub actors.
# Published: none
# Expected: about 56% from 327 faces
# Data: FaceScrub's lists are available on request: run `facecli data get facescrub`.
# Run: facecli init facescrub-mlp --recipe facescrub-mlp --data facescrub && cd facescrub-mlp && dvc repro
#
# The assignment leaves the width, the split and the training open: these are our choice.
preprocess:
  classes:
    - Lorraine Bracco
    - Gerard Butler
    - Peri Gilpin
    - Angie Harmon
    - Daniel Radcliffe
    - Michael Vartan
  size: 60
  grey: true
  near_duplicates: resized
models:
  mlp:
    scaling: unit
    layers:
      - {dense: 512}
    epochs: 20
    batch_size: 128
    learning_rate: 0.001
    weight_decay: 0
    schedule: constant
    warmup: 0
    balance_classes: false
    keep: best
