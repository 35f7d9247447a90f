"""The project's MLflow store: runs, the model registry and model downloads."""
