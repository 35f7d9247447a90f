name: demo                      # The MLflow experiment and registered model.
recipe: demo                    # The source recipe; logged as a run tag.

preprocess:
  layout: auto                  # auto, folders, names, table, urls, idx, cifar, casia or voc.
  path_column: null             # Path header of a label table; null: detect.
  label_column: null            # Label header of a label table; null: detect.
  multi_label: null             # Allow several labels per image; null: if a label table has them.
  classes: null                 # Classes to include; null: all.
  exclude: null                 # Classes to exclude.
  min_per_class: 1              # Exclude classes with fewer images.
  max_per_class: null           # Subsample classes with more images.
  colour_only: false            # Exclude grayscale images.
  quota: null                   # Maximum total number of images.
  crop: null                    # Left, top, right and bottom, as fractions of the image size.
  size: [112, 92]               # Height and width of the model's input.
  grey: false                   # Convert to single-channel grayscale.
  resize: stretch               # stretch, pad, or crop (discards the edges).
  validation: 0.15              # Validation fraction of each class.
  test: 0.15                    # Test fraction of each class.
  near_duplicates: true         # Keep near duplicates in one split. true: also mirrored, cropped or recolored; resized: only resized or recompressed; false: only identical files.
  seed: 0                       # Changing the seed or a fraction reassigns the splits.

faces:
  enabled: false                # Classify each face, not the whole image.
  detector: hf://opencv/face_detection_yunet@3cc26e7f1014a5ee5d74a42acee58bafc9d0a310/face_detection_yunet_2023mar.onnx # YuNet: a hub reference or a path.
  embedder: hf://opencv/face_recognition_sface@3d7082438a6e4551e840c9b2bb60b71e8da4b524/face_recognition_sface_2021dec.onnx # A hub reference or a path.
  confidence: 0.7               # Minimum detection confidence.
  min_size: 32                  # Minimum face size to identify, in pixels.
  verify_threshold: null        # Minimum similarity for `verify`; null: the embedder's default.
  min_unknown_threshold: null   # Lower bound of the unknown threshold; null: the embedder's default.
  cluster_threshold: null       # Minimum similarity for `cluster`; null: the embedder's default.

models:                         # The candidates, by name.
  cnn:
    backbone: null              # A name, hf://OWNER/REPO, a directory, a project or `embedder`; A+B: both, concatenated; null: none.
    backbone_output: null       # The backbone layer to take features from; null: the last.
    pooling: average            # Reduction of the feature map to a vector: average or flatten.
    fine_tune: false            # Also train the backbone, except its BatchNorm.
    size: [40, 32]              # Network input size; null: automatic.
    scaling: centred            # Without a backbone: centred (-1 to 1), unit (0 to 1) or raw (0 to 255).
    layers:
      - {conv: 24, kernel: 3, stride: 1, padding: same, batch_norm: true, activation: relu}
      - {pool: 2, stride: null}
      - {conv: 48, kernel: 3, stride: 1, padding: same, batch_norm: true, activation: relu}
      - {pool: 2, stride: null}
      - {conv: 96, kernel: 3, stride: 1, padding: same, batch_norm: true, activation: relu}
      - {pool: 2, stride: null}
      - {dropout: 0.3}
      - {dense: 128, batch_norm: true, activation: relu}
    classifier: softmax         # softmax; sigmoid, for two classes; prototypes: the nearest class mean; logistic: cross-validated L-BFGS, with no epochs.
    refit: false                # After scoring, refit a prototypes or logistic head on all splits.
    trial: null                 # Screen the backbone on a sample first.
    epochs: 60                  # Passes over the training split.
    steps: null                 # Total training steps; overrides `epochs`.
    epoch_steps: null           # Steps per epoch, between validations; null: one pass.
    batch_size: 40              # Images per step, summed over all GPUs.
    optimizer: adamw            # adamw (Adam, when weight_decay is 0), muon, sgd or adagrad.
    learning_rate: 0.004        # Peak rate, reached after warm-up.
    fine_tune_rate: 5e-05       # Peak learning rate of the backbone, with fine_tune.
    momentum: 0.9               # Momentum coefficient of sgd.
    weight_decay: 0.05          # Decoupled; for kernels only.
    schedule: cosine            # Learning rate decay: cosine, linear, inverse_time or constant.
    rate_decay: 0.0005          # For inverse_time: the rate is divided by 1 + rate_decay x step.
    warmup: 0.1                 # Fraction of the steps used for warm-up.
    plateau: null               # Reduce the rate when the validation loss plateaus.
    label_smoothing: 0.1        # Probability mass spread uniformly over all classes.
    balance_classes: true       # Sample every class equally often.
    augment:                    # Disables the feature cache of a frozen backbone.
      flip: true                # Flip horizontally.
      flip_vertical: false      # Flip vertically.
      rotate: 10.0              # Degrees.
      shear: 0.0                # Degrees.
      shift: 0.08               # Fraction of the side length.
      zoom: 0.1                 # Fraction of the side length, in or out.
      brightness: 0.1           # Fraction of the pixel range.
      contrast: 0.2             # Relative change in contrast.
      cutout: 0.0               # Side of a gray patch, as a fraction of the image's.
    patience: null              # Stop after this many epochs without a lower validation loss.
    stop_below: null            # Stop once the validation loss is below this value.
    keep: best                  # Weights to keep: best (lowest validation loss) or last.
    precision: auto             # auto (mixed where it is faster), float32, mixed_float16, mixed_bfloat16.
    seed: 0                     # Seed for initialization, shuffling and augmentation.
  resnet18:
    backbone: resnet18
    backbone_output: null
    pooling: average
    fine_tune: false
    size: null
    scaling: centred
    layers: []
    classifier: softmax
    refit: false
    trial: null
    epochs: 30
    steps: null
    epoch_steps: null
    batch_size: 32
    optimizer: adamw
    learning_rate: 0.001
    fine_tune_rate: 5e-05
    momentum: 0.9
    weight_decay: 0.01
    schedule: cosine
    rate_decay: 0.0005
    warmup: 0.1
    plateau: null
    label_smoothing: 0.0
    balance_classes: true
    augment:
      flip: false
      flip_vertical: false
      rotate: 0.0
      shear: 0.0
      shift: 0.0
      zoom: 0.0
      brightness: 0.0
      contrast: 0.0
      cutout: 0.0
    patience: null
    stop_below: null
    keep: best
    precision: auto
    seed: 0

export:
  unknown_rate: 0.02            # Target fraction of known-class images rejected as unknown.
  stranger_rate: 0.01           # With a face embedder: target false accept rate.
  target_precision: null        # Predict unknown below the confidence that gives this precision; null: off.
  int8: false                   # Quantize the backbone if it is faster on a CPU and loses at most 0.5 points.

select:
  significance: 0.05            # Significance level of the paired test between candidates.
  tie_margin: 0.01              # Maximum accuracy loss for a cheaper candidate; 0.01: 1 point.
  max_latency_ms: null          # Exclude candidates that are slower on one CPU thread.
  upload_images: false          # Send sample images to a remote MLflow server; a local store always gets them.

sweep: null                     # The search space of `facecli sweep`.
