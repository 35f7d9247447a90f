"""The prediction record. The CSV, Parquet and OpenAPI schemas are derived from its fields."""

from dataclasses import dataclass, field, fields
from operator import attrgetter
from typing import Any, Literal, NamedTuple

from serving.common.geometry import Box

Status = Literal["ok", "unknown", "no_face", "error"]

TOP_K = 3
BOX_COORDINATES = ("x1", "y1", "x2", "y2")


class LabelScore(NamedTuple):
    """A label and its calibrated probability."""

    label: str
    confidence: float


@dataclass(frozen=True, slots=True)
class Prediction:
    """The result for one image or, from a face model, for one face."""

    path: str = field(doc="The input path. Over HTTP, the multipart file name or 'upload'.")
    status: Status
    label: str | None = field(default=None, doc="Null unless the status is 'ok'.")
    confidence: float | None = field(
        default=None, doc="The probability of `label`, or of the top label."
    )
    box: Box | None = field(default=None, doc="x1, y1, x2, y2 in the upright, full-size image.")
    top: tuple[LabelScore, ...] = field(default=(), doc=f"The {TOP_K} most probable labels.")
    error: str | None = field(default=None, doc="Null unless the status is 'error'.")

    def as_dict(self) -> dict[str, Any]:
        """Return the JSON representation: tuples become lists, and label scores become objects."""
        values = dict(zip(FIELD_NAMES, _get_field_values(self), strict=True))
        values["box"] = list(self.box) if self.box else None
        values["top"] = [score._asdict() for score in self.top]
        return values

    def __reduce__(self) -> tuple[type[Prediction], tuple[object, ...]]:
        """Pickle as constructor arguments, which is faster than the dataclass default."""
        return Prediction, _get_field_values(self)


FIELD_NAMES = tuple(definition.name for definition in fields(Prediction))
_get_field_values = attrgetter(*FIELD_NAMES)
