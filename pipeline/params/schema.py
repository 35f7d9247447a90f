"""The top-level schema of params.yaml, with one section per stage."""

import re
from typing import Annotated, Self

from pydantic import AfterValidator, Field, PositiveInt, model_validator

from pipeline.params.backbones import EMBEDDER
from pipeline.params.candidate import Candidate
from pipeline.params.layers import validate_layer_shapes
from pipeline.params.preprocess import Preprocess
from pipeline.params.section import Section
from pipeline.params.sweep import Sweep
from serving.faces.alignment import CROP_SIZE
from serving.faces.detection import DEFAULT_CONFIDENCE, DEFAULT_MIN_SIZE
from serving.faces.weights import DEFAULT_DETECTOR, DEFAULT_EMBEDDER, SimilarityThreshold


def _validate_name(name: str) -> str:
    # Names become parts of commands, paths and models:/ URIs.
    if not re.fullmatch(r"\w[\w-]*", name):
        raise ValueError(f"invalid name {name!r}: use letters, digits, - and _")
    return name


Name = Annotated[str, AfterValidator(_validate_name)]


class Faces(Section):
    """Face detection and comparison in uncropped images."""

    enabled: bool = Field(False, description="Classify each face, not the whole image.")
    detector: str = Field(DEFAULT_DETECTOR, description="YuNet: a hub reference or a path.")
    embedder: str = Field(DEFAULT_EMBEDDER, description="A hub reference or a path.")
    confidence: float = Field(
        DEFAULT_CONFIDENCE, gt=0, lt=1, description="Minimum detection confidence."
    )
    min_size: PositiveInt = Field(
        DEFAULT_MIN_SIZE, description="Minimum face size to identify, in pixels."
    )
    verify_threshold: SimilarityThreshold | None = Field(
        None,
        repr=False,
        description="Minimum similarity for `verify`; null: the embedder's default.",
    )
    min_unknown_threshold: SimilarityThreshold | None = Field(
        None,
        repr=False,
        description="Lower bound of the unknown threshold; null: the embedder's default.",
    )
    cluster_threshold: SimilarityThreshold | None = Field(
        None,
        repr=False,
        description="Minimum similarity for `cluster`; null: the embedder's default.",
    )


class Export(Section):
    """The `unknown` thresholds and the precision of the exported model."""

    unknown_rate: float = Field(
        0.02, ge=0, le=0.5, description="Target fraction of known-class images rejected as unknown."
    )
    stranger_rate: float = Field(
        0.01, gt=0, le=0.5, description="With a face embedder: target false accept rate."
    )
    target_precision: float | None = Field(
        None,
        gt=0,
        lt=1,
        description="Predict unknown below the confidence that gives this precision; null: off.",
    )
    int8: bool = Field(
        False,
        description="Quantize the backbone if it is faster on a CPU and loses at most 0.5 points.",
    )


class Select(Section):
    """Selection and logging of the best candidate."""

    significance: float = Field(
        0.05, gt=0, le=0.5, description="Significance level of the paired test between candidates."
    )
    tie_margin: float = Field(
        0.01,
        ge=0,
        le=1,
        description="Maximum accuracy loss for a cheaper candidate; 0.01: 1 point.",
    )
    max_latency_ms: float | None = Field(
        None, gt=0, description="Exclude candidates that are slower on one CPU thread."
    )
    upload_images: bool = Field(
        False,
        description="Send sample images to a remote MLflow server; a local store always gets them.",
    )


class Params(Section):
    """All parameters of the pipeline."""

    name: Name = Field("facecli", description="The MLflow experiment and registered model.")
    recipe: str = Field("custom", description="The source recipe; logged as a run tag.")
    preprocess: Preprocess = Preprocess()
    faces: Faces = Faces()
    models: dict[Name, Candidate] = Field(min_length=1, description="The candidates, by name.")
    export: Export = Export()
    select: Select = Select()
    sweep: Sweep | None = Field(None, description="The search space of `facecli sweep`.")

    @model_validator(mode="after")
    def _validate_across_sections(self) -> Self:
        if all(candidate.trial for candidate in self.models.values()):
            raise ValueError("models: every candidate has a trial: at least one must be null")
        for name, candidate in self.models.items():
            try:
                self._validate_candidate(candidate)
            except ValueError as error:
                raise ValueError(f"models.{name}.{error}") from error
        if self.faces.enabled and self.preprocess.shape != (CROP_SIZE, CROP_SIZE, 3):
            raise ValueError(
                f"preprocess.size: faces.enabled requires size {CROP_SIZE} and grey: false, got "
                f"shape {self.preprocess.shape}: use models.NAME.size for another input size"
            )
        return self

    @model_validator(mode="after")
    def _disable_multi_label_for_faces(self) -> Self:
        """In a face model's table, several rows for one image are several faces."""
        if self.faces.enabled:
            if self.preprocess.multi_label:
                raise ValueError(
                    "preprocess.multi_label: must not be true with faces.enabled, "
                    "which gives each face one label"
                )
            preprocess = self.preprocess.model_copy(update={"multi_label": False})
            object.__setattr__(self, "preprocess", preprocess)  # The model is frozen.
        return self

    def _validate_candidate(self, candidate: Candidate) -> None:
        if candidate.backbone == EMBEDDER and not self.faces.enabled:
            raise ValueError("backbone: embedder requires faces.enabled: true")
        size = None if candidate.backbone else candidate.size or self.preprocess.size
        validate_layer_shapes(candidate.layers, size, self.preprocess.shape[2])
