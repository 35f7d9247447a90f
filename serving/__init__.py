"""Inference with an exported model. The public API is `serving.predictor.Predictor`."""

import os

# Disable telemetry here, because each library reads its variable once, when it is first imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["DVC_NO_ANALYTICS"] = "1"
