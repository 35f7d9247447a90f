"""Benchmark settings and results."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import median


@dataclass(frozen=True)
class RunSettings:
    repeat_count: int = 3
    is_smoke_test: bool = False

    def select_size[T](self, full: T, smoke: T) -> T:
        return smoke if self.is_smoke_test else full

    def measure_interleaved[Key, Value](
        self, runners: Mapping[Key, Callable[[], Value]]
    ) -> dict[Key, list[Value]]:
        """Call the runners round-robin, so that drift in machine speed affects all equally."""
        samples: dict[Key, list[Value]] = {key: [] for key in runners}
        for _ in range(self.repeat_count):
            for key, run in runners.items():
                samples[key].append(run())
        return samples


@dataclass(frozen=True)
class Comparison:
    """One table row: samples of facecli and of a baseline, from the same run."""

    job: str
    baseline: str  # a peer with its version, or a limit
    samples: Sequence[float]
    baseline_samples: Sequence[float]
    unit: str  # higher is better if it ends in "/s", and lower otherwise
    target: float | None = None  # the minimum acceptable ratio
    note: str = ""

    @property
    def ratio(self) -> float:
        """The ratio of the medians, oriented so that a value above 1 favors facecli."""
        ratio = median(self.samples) / median(self.baseline_samples)
        return ratio if self.unit.endswith("/s") else 1 / ratio
