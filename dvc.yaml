# `facecli init` derives a project's dvc.yaml from this one, without the demo stage and code deps.
# A stage's deps cover every module that it imports; a test checks this.
stages:
  demo:
    desc: Install the demo faces in data/ and images/ if they are empty.
    cmd: python -m pipeline.stages demo
    outs:
      - build/demo:
          cache: false

  preprocess:
    desc: Decode, find duplicates, split, and pack into shards.
    cmd: python -m pipeline.stages preprocess
    deps:
      - constraints.txt
      - data
      - pipeline/artifacts
      - pipeline/datasets
      - pipeline/features
      - pipeline/models
      - pipeline/params
      - pipeline/paths.py
      - pipeline/stages/preprocess.py
      - serving/common
      - serving/engine
      - serving/errors.py
      - serving/faces
      - serving/limits.py
      - serving/media
      - serving/runtime
    params:
      - preprocess
      - faces
    outs:
      # Unchanged shards are kept, and the directory is replaced by a rename.
      - build/dataset:
          persist: true
      - splits.json:
          cache: false
          persist: true

  train:
    foreach: ${models}
    do:
      desc: Train one candidate, as one MLflow run.
      cmd: python -m pipeline.stages train "${key}"
      deps:
        - build/dataset
        - pipeline/artifacts
        - pipeline/datasets
        - pipeline/evaluation
        - pipeline/features
        - pipeline/models
        - pipeline/params
        - pipeline/paths.py
        - pipeline/reports/figures.py
        - pipeline/reports/style.py
        - pipeline/stages/train.py
        - pipeline/tracking
        - pipeline/training
        - serving/common
        - serving/engine/decision.py
        - serving/errors.py
        - serving/faces
        - serving/limits.py
        - serving/media
        - serving/registry
        - serving/runtime
      params:
        - models.${key}
      outs:
        - build/trained/${key}

  export:
    foreach: ${models}
    do:
      desc: Convert to ONNX, calibrate, and check against Keras.
      cmd: python -m pipeline.stages export "${key}"
      deps:
        - build/dataset
        - build/trained/${key}
        - pipeline/artifacts
        - pipeline/evaluation
        - pipeline/export
        - pipeline/features
        - pipeline/models
        - pipeline/params
        - pipeline/paths.py
        - pipeline/stages/export.py
        - pipeline/tracking/stage_dependencies.py
        - serving/common
        - serving/engine
        - serving/errors.py
        - serving/faces
        - serving/limits.py
        - serving/media
        - serving/runtime
      params:
        - export
      outs:
        - build/exported/${key}

  select:
    desc: Select on validation, score the test split, log and register.
    cmd: python -m pipeline.stages select
    deps:
      - build/dataset
      - build/exported
      - pipeline/artifacts
      - pipeline/datasets
      - pipeline/evaluation
      - pipeline/features
      - pipeline/models
      - pipeline/params
      - pipeline/paths.py
      - pipeline/reports
      - pipeline/stages/publishing.py
      - pipeline/stages/select.py
      - pipeline/tracking
      - serving/common
      - serving/engine
      - serving/errors.py
      - serving/faces
      - serving/limits.py
      - serving/media
      - serving/registry
      - serving/runtime
    params:
      - name
      - models
      - export
      - select
    outs:
      - build/selected
      # DVC deletes outputs before a stage runs; these must survive a failed run.
      - models:
          persist: true
    metrics:
      - metrics.json:
          cache: false
          persist: true

  report:
    desc: Audit the data, and write the HTML report.
    cmd: python -m pipeline.stages report
    deps:
      - build/dataset
      - build/exported
      - build/selected
      - pipeline/artifacts
      - pipeline/datasets
      - pipeline/evaluation
      - pipeline/features
      - pipeline/models
      - pipeline/params
      - pipeline/paths.py
      - pipeline/reports
      - pipeline/stages/report.py
      - serving/batch
      - serving/common
      - serving/engine
      - serving/errors.py
      - serving/faces
      - serving/limits.py
      - serving/media
      - serving/runtime
    params:
      - name
      - models
    outs:
      - reports

# Validation only, because these are for comparing experiments.
plots:
  - reports/plots/loss:
      x: epoch
      y: [train, validation]
      y_label: loss
  - reports/plots/accuracy:
      x: epoch
      y: [train, validation]
      y_label: accuracy
  - reports/plots/confusion:
      template: confusion
      x: predicted
      y: label
