"""The search space, and the conversion of a trial's values into a candidate."""

import copy
from typing import Any

from pydantic import ValidationError

from pipeline.params.candidate import Candidate
from pipeline.params.keys import resolve_dotted_key
from pipeline.params.loading import validate_params
from pipeline.params.schema import Params
from pipeline.params.sweep import HIDDEN_DROPOUT, HIDDEN_KEYS, HIDDEN_LAYERS, HIDDEN_WIDTH, Range
from pipeline.paths import PARAMS
from serving.common.files import compute_cache_key
from serving.errors import UserError

TrialValues = dict[str, Any]

_EXAMPLE = "sweep: {space: {learning_rate: [0.0003, 0.001, 0.003]}}"
_LOGISTIC_EXAMPLE = "sweep: {space: {backbone: [efficientnet_b0, resnet18, dinov2_small]}}"
_DEFAULT_WIDTH = 256
_EPSILON = 1e-6
_MAX_HIDDEN_LAYERS = 100
# A logistic head ignores the other keys, so all of their trials would give the same model.
_LOGISTIC_KEYS = ("backbone", "backbone_output", "size", "balance_classes")


class SearchSpace:
    """The `sweep:` section, validated against the candidate that it varies."""

    def __init__(self, params: Params) -> None:
        if params.sweep is None:
            is_logistic = next(iter(params.models.values())).classifier == "logistic"
            example = _LOGISTIC_EXAMPLE if is_logistic else _EXAMPLE
            raise UserError(
                f"{PARAMS}: sweep is not set: expected a search space, such as `{example}`"
            )
        self.sweep = params.sweep
        self.name = self.sweep.candidate or next(iter(params.models))
        if self.name not in params.models:
            raise UserError(
                f"{PARAMS}: sweep.candidate: models has no {self.name}: "
                f"expected one of {', '.join(params.models)}"
            )
        keys = self.sweep.space
        is_logistic = params.models[self.name].classifier == "logistic" and "classifier" not in keys
        if is_logistic and (ignored_keys := [key for key in keys if key not in _LOGISTIC_KEYS]):
            raise UserError(
                f"{PARAMS}: sweep.space.{ignored_keys[0]}: models.{self.name} has classifier: "
                f"logistic, which uses only {', '.join(_LOGISTIC_KEYS)}: "
                "set its classifier to softmax and refit to false"
            )
        self._params = params
        self.values = {
            key: self._validate_values(key, values) for key, values in self.sweep.space.items()
        }

    @property
    def id(self) -> str:
        """A stored hash. It excludes the candidate's swept values, which --apply changes."""
        first_values = {key: _get_boundary_values(values)[0] for key, values in self.values.items()}
        return compute_cache_key(
            self.name, self.values, self._apply_values(first_values), self._params.faces
        )

    def build_candidate(self, trial_values: TrialValues) -> Candidate:
        # A single candidate may not have a `trial`, and a sweep does not use it.
        fields = self._apply_values(trial_values)
        content = self._params.model_dump(mode="json", exclude={"sweep"})
        content["models"] = {self.name: fields | {"trial": None}}
        candidate = validate_params(content, str(PARAMS)).models[self.name]
        return candidate.model_copy(update={"trial": self._params.models[self.name].trial})

    def _apply_values(self, trial_values: TrialValues) -> dict[str, Any]:
        fields = self._params.models[self.name].model_dump(mode="json")
        # Sorting applies a section before the keys inside it.
        for key in sorted(set(trial_values) - set(HIDDEN_KEYS)):
            node, last_key = resolve_dotted_key(key, fields)
            node[last_key] = copy.deepcopy(trial_values[key])
        if any(key in trial_values for key in HIDDEN_KEYS):
            fields["layers"] = _replace_hidden_layers(fields["layers"], trial_values)
        return fields

    def _validate_values(
        self, key: str, values: tuple[Any, ...] | Range
    ) -> tuple[Any, ...] | Range:
        """Reject invalid values before any trial, and normalize the others."""
        for value in _get_boundary_values(values):
            try:
                Candidate.model_validate(self._apply_values({key: value}))
            except ValidationError as error:
                # An error without `loc` involves several keys; another swept key may resolve it.
                if errors := [e for e in error.errors() if e["loc"] or e["type"] != "value_error"]:
                    reason = errors[0]["msg"].removeprefix("Value error, ")
                    raise UserError(f"{PARAMS}: sweep.space.{key}: {value!r}: {reason}") from error
            except (LookupError, TypeError, ValueError) as error:
                raise UserError(
                    f"{PARAMS}: sweep.space.{key}: models.{self.name} has no such key"
                ) from error
        if not isinstance(values, Range):
            return tuple({repr(value): value for value in values}.values())
        number_type = float if self._accepts_floats(key, values) else int
        return values.model_copy(
            update={"low": number_type(values.low), "high": number_type(values.high)}
        )

    def _accepts_floats(self, key: str, values: Range) -> bool:
        """Return whether `key` accepts floats. The bounds in `{low: 0, high: 1}` are ambiguous."""
        if key in HIDDEN_KEYS:
            return key == HIDDEN_DROPOUT
        try:
            Candidate.model_validate(self._apply_values({key: values.low + _EPSILON}))
        except ValidationError as error:
            return not any(e["loc"] for e in error.errors())
        return True


def _get_boundary_values(values: tuple[Any, ...] | Range) -> tuple[Any, ...]:
    return (values.low, values.high) if isinstance(values, Range) else values


def _replace_hidden_layers(
    layers: list[dict[str, Any]], trial_values: TrialValues
) -> list[dict[str, Any]]:
    """Replace the dense layers at the end, and their dropout. Keys that are not swept are kept."""
    start = len(layers)
    for index in reversed(range(len(layers))):
        if "dense" in layers[index]:
            start = index
        elif "dropout" not in layers[index]:
            break
    dense_layers = [layer for layer in layers[start:] if "dense" in layer] or [
        {"dense": _DEFAULT_WIDTH}
    ]
    rates = [layer["dropout"] for layer in layers[start:] if "dropout" in layer] or [0]
    layer_count, rate = (
        trial_values.get(HIDDEN_LAYERS, len(dense_layers)),
        trial_values.get(HIDDEN_DROPOUT, rates[0]),
    )
    if not isinstance(layer_count, int) or not 0 <= layer_count <= _MAX_HIDDEN_LAYERS:
        raise UserError(
            f"{PARAMS}: sweep.space.{HIDDEN_LAYERS}: {layer_count!r}: "
            f"expected an integer from 0 to {_MAX_HIDDEN_LAYERS}"
        )
    width = {"dense": trial_values[HIDDEN_WIDTH]} if HIDDEN_WIDTH in trial_values else {}
    hidden_layers = []
    for index in range(layer_count):
        hidden_layers.append(dense_layers[min(index, len(dense_layers) - 1)] | width)
        hidden_layers += [{"dropout": rate}] if rate else []
    return layers[:start] + hidden_layers
