"""Experiment tags for MLflow's UI, whose default run table shows no metrics."""

import json
import time

# Without this tag, MLflow opens the experiment in its GenAI view.
EXPERIMENT_KIND_TAGS = {"mlflow.experimentKind": "custom_model_development"}

_METRICS = ("validation.accuracy", "test.accuracy", "latency_ms", "size_mb")
_PARAMS = ("backbone", "layers", "learning_rate")


def build_view_tags(experiment_id: str) -> dict[str, str]:
    """Return the tags for a saved view of the metrics, and for a note that links to it."""
    columns = [*(f"metrics.`{key}`" for key in _METRICS), *(f"params.`{key}`" for key in _PARAMS)]
    state = {"selectedColumns": columns, "orderByKey": columns[0]}
    view = {"name": "Scores", "createdAt": int(1000 * time.time()), "state": json.dumps(state)}
    options = "workflowType=machine_learning&viewStateShareKey=scores"
    return {
        "mlflow.sharedViewState.scores": json.dumps(view),
        "mlflow.note.content": (
            f"**[Scores](#/experiments/{experiment_id}/runs?{options})** ranks the runs by "
            "validation accuracy, with latency and size. Only a selected model has a test score."
        ),
    }
