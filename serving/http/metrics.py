"""The Prometheus metrics. No label value is client-controlled."""

import os

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector

REQUESTS = Counter("facecli_requests", "Completed requests.", ["route", "status"])
REQUEST_SECONDS = Histogram(
    "facecli_request_seconds",
    "Latency from the end of the request headers to the response.",
    ["route"],
    buckets=(0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10),
)
PREDICTIONS = Counter("facecli_predictions", "Predictions returned.", ["status"])
BATCH_SIZE = Histogram(
    "facecli_batch_size", "Images per chunk taken from the queue.", buckets=(1, 2, 4, 8, 16, 32)
)
QUEUED_IMAGES = Gauge(
    "facecli_queued_images", "Admitted images that await a result.", multiprocess_mode="livesum"
)
BODY_BYTES = Gauge(
    "facecli_body_bytes", "Bytes of request bodies buffered in memory.", multiprocess_mode="livesum"
)

# Only the process that owns the model updates these.
MODEL_REGISTRY = CollectorRegistry()
MODEL_INFO = Info("facecli_model", "The current model.", registry=MODEL_REGISTRY)
MODEL_UPDATES = Counter(
    "facecli_model_updates", "Model reload attempts.", ["outcome"], registry=MODEL_REGISTRY
)


def render_request_metrics() -> bytes:
    """Render the request metrics, summed over all frontend processes if there are several."""
    if "PROMETHEUS_MULTIPROC_DIR" not in os.environ:
        return generate_latest()
    return generate_latest(MultiProcessCollector(None))
