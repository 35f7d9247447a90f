# Face recognition in uncropped images.
#
# Each face is detected, aligned and embedded, then labelled with the nearest prototype or unknown.
preprocess:
  size: 112
faces:
  enabled: true
models:
  embedder:
    backbone: embedder
    classifier: prototypes
    refit: true
