"""The `sweep:` section: which keys of one candidate `facecli sweep` varies, and how."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Discriminator, Field, PositiveInt, Tag, model_validator

from pipeline.params.candidate import Candidate
from pipeline.params.section import Section, format_key_hint

# Virtual keys that generate the trailing dense and dropout entries of a candidate's `layers`.
HIDDEN_LAYERS, HIDDEN_WIDTH, HIDDEN_DROPOUT = HIDDEN_KEYS = (
    "hidden_layers",
    "hidden_width",
    "hidden_dropout",
)
_MAX_GRID_SIZE = 100_000


class Range(Section):
    """A closed interval. Only integers are sampled for an integer key."""

    low: int | float = Field(description="Minimum value.")
    high: int | float = Field(description="Maximum value.")
    log: bool = Field(False, description="Sample on a logarithmic scale.")

    @model_validator(mode="after")
    def _validate_bounds(self) -> Self:
        if self.low >= self.high:
            raise ValueError(f"low ({self.low}) must be below high ({self.high})")
        if self.log and self.low <= 0:
            raise ValueError(f"with log, low ({self.low}) must be above 0")
        return self


def _get_distribution_tag(values: Any) -> str | None:
    if isinstance(values, list | tuple):
        return "<choices>" if values else None
    return "<range>" if isinstance(values, dict | Range) else None


def _validate_space_keys(space: dict[str, Any]) -> dict[str, Any]:
    allowed_keys = [*Candidate.model_fields, *HIDDEN_KEYS]
    for key in space:
        if (root_key := key.split(".")[0]) not in allowed_keys:
            hint = format_key_hint(root_key, allowed_keys)
            raise ValueError(f"{key}: unknown candidate key: {hint}")
    return space


Distribution = Annotated[
    Annotated[tuple[Any, ...], Tag("<choices>")] | Annotated[Range, Tag("<range>")],
    Discriminator(
        _get_distribution_tag,
        custom_error_type="values",
        custom_error_message="write a list such as [0, 0.5], or {low: 0.001, high: 0.1, log: true}",
    ),
]


class Sweep(Section):
    """A search over one candidate's keys."""

    candidate: str | None = Field(None, description="The candidate to tune; null: the first.")
    method: Literal["grid", "tpe", "random"] = Field(
        "grid", description="grid: every combination; tpe learns from earlier trials; or random."
    )
    trials: PositiveInt | None = Field(
        None, description="Total trials; null: the full grid, or 20."
    )
    prune: bool = Field(True, description="Stop trials that underperform earlier ones.")
    seed: int = Field(0, ge=0, lt=2**31, description="Seed for sampling and ordering trials.")
    space: Annotated[dict[str, Distribution], AfterValidator(_validate_space_keys)] = Field(
        min_length=1, description="Dotted keys of the candidate, each with a list or a range."
    )

    @model_validator(mode="after")
    def _validate_grid(self) -> Self:
        for key, values in self.space.items():
            if self.method == "grid" and isinstance(values, Range):
                raise ValueError(
                    f"space.{key}: a grid needs a list, got a range: use a list or method: tpe"
                )
        grid_size = math.prod(len(v) for v in self.space.values() if isinstance(v, tuple))
        if self.method == "grid" and grid_size > _MAX_GRID_SIZE:
            raise ValueError(
                f"space: grid size {grid_size:,} is too large (limit {_MAX_GRID_SIZE:,}): "
                "use method: tpe"
            )
        return self
