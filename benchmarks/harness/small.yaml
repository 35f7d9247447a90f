# A network small enough that decoding and per-image overhead dominate the run time.
preprocess:
  size: 32
models:
  cnn:
    layers:
      - {conv: 16, batch_norm: true}
      - {pool: 2}
      - {conv: 32, batch_norm: true}
      - {pool: 2}
      - {conv: 64, batch_norm: true}
      - {global_pool: average}
    epochs: 10
    learning_rate: 0.01
