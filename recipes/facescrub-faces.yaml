# The six FaceScrub actors, aligned and embedded by a face model.
# Expected: about 100% from 327 faces
# Data: FaceScrub's lists are available on request: run `facecli data get facescrub`.
# Run: facecli init facescrub-faces --recipe facescrub-faces --data facescrub && cd facescrub-faces && dvc repro
preprocess:
  classes:
    - Lorraine Bracco
    - Gerard Butler
    - Peri Gilpin
    - Angie Harmon
    - Daniel Radcliffe
    - Michael Vartan
  size: 112
  near_duplicates: resized
faces:
  enabled: true
models:
  embedder:
    backbone: embedder
    classifier: prototypes
