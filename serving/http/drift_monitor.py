"""Drift signals over the most recent requests. The window holds sketches, and no image."""

from collections import deque
from collections.abc import Iterable, Iterator

from prometheus_client.metrics_core import GaugeMetricFamily

from serving.engine import drift
from serving.engine.classification import ImageResult, Outcome
from serving.engine.decision import DecisionRule
from serving.runtime.model_reference import DriftReference


class DriftMonitor:
    """A Prometheus collector. The tests run when it is scraped, not on the request path."""

    def __init__(self, reference: DriftReference) -> None:
        self._reference = drift.DriftSample.from_reference(reference)
        self._window: deque[drift.Observation] = deque(maxlen=drift.MAX_SAMPLE_SIZE)

    def record(self, outcomes: Iterable[Outcome], rule: DecisionRule) -> None:
        for outcome in outcomes:
            if isinstance(outcome, ImageResult) and (item := drift.observe_image(outcome, rule)):
                self._window.append(item)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        observations = self._window.copy()
        description = "Images in the drift window."
        yield GaugeMetricFamily("facecli_drift_window_images", description, len(observations))
        if len(observations) < drift.MIN_SAMPLE_SIZE:
            return
        sample = drift.DriftSample.from_observations(observations)
        report = drift.detect_drift(self._reference, sample)
        description = "1 if the window differs significantly from the model's reference."
        yield GaugeMetricFamily("facecli_drift_detected", description, bool(report.drifted_signals))
        description = "The p-value of each drift test."
        p_values = GaugeMetricFamily("facecli_drift_p_value", description, labels=["signal"])
        for signal, p_value in report.p_values.items():
            p_values.add_metric([signal], p_value)
        yield p_values
