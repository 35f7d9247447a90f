"""One entry under `models:`: a network and its training settings."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt, model_validator

from pipeline.params.backbones import EMBEDDER, check_backbone_name, split_backbone_names
from pipeline.params.layers import Layer
from pipeline.params.section import Section


def _expand_square_size(size: Any) -> Any:
    return (size, size) if isinstance(size, int) else size


SideLength = Annotated[int, Field(ge=8, le=2048)]
ImageSize = Annotated[tuple[SideLength, SideLength], BeforeValidator(_expand_square_size)]
BackboneName = Annotated[str, AfterValidator(check_backbone_name)]


class Augment(Section):
    """Random transforms of training images. Each is sampled uniformly, up to its value."""

    flip: bool = Field(False, description="Flip horizontally.")
    flip_vertical: bool = Field(False, description="Flip vertically.")
    rotate: float = Field(0, ge=0, le=180, description="Degrees.")
    shear: float = Field(0, ge=0, le=60, description="Degrees.")
    shift: float = Field(0, ge=0, lt=1, description="Fraction of the side length.")
    zoom: float = Field(0, ge=0, lt=1, description="Fraction of the side length, in or out.")
    brightness: float = Field(0, ge=0, le=1, description="Fraction of the pixel range.")
    contrast: float = Field(0, ge=0, le=1, description="Relative change in contrast.")
    cutout: float = Field(
        0, ge=0, lt=1, description="Side of a gray patch, as a fraction of the image's."
    )


class Trial(Section):
    """Train an expensive frozen backbone only if it outperforms a baseline on a sample."""

    against: BackboneName | Annotated[tuple[BackboneName, ...], Field(min_length=1)] = Field(
        description="The baseline backbone, or a list of them from cheapest to costliest."
    )
    photos: int = Field(400, ge=50, description="Sample size; at least 10% of the images.")

    @property
    def baselines(self) -> tuple[str, ...]:
        return (self.against,) if isinstance(self.against, str) else self.against


class Plateau(Section):
    """Reduce the learning rate when the validation loss stops improving."""

    patience: PositiveInt = Field(5, description="Epochs without improvement before a reduction.")
    factor: float = Field(0.1, gt=0, lt=1, description="Learning rate multiplier per reduction.")
    floor: float = Field(0, ge=0, description="Minimum learning rate.")


class Candidate(Section):
    """A network and its training settings."""

    backbone: BackboneName | None = Field(
        None,
        description="A name, hf://OWNER/REPO, a directory, a project or `embedder`; "
        "A+B: both, concatenated; null: none.",
    )
    backbone_output: str | None = Field(
        None, description="The backbone layer to take features from; null: the last."
    )
    pooling: Literal["average", "flatten"] = Field(
        "average",
        description="Reduction of the feature map to a vector: average or flatten.",
    )
    fine_tune: bool = Field(False, description="Also train the backbone, except its BatchNorm.")
    size: ImageSize | None = Field(None, description="Network input size; null: automatic.")
    scaling: Literal["centred", "unit", "raw"] = Field(
        "centred",
        description="Without a backbone: centred (-1 to 1), unit (0 to 1) or raw (0 to 255).",
    )
    layers: list[Layer] = Field([], description="Hidden layers. The output layer is added.")
    classifier: Literal["softmax", "sigmoid", "prototypes", "logistic"] = Field(
        "softmax",
        description="softmax; sigmoid, for two classes; prototypes: the nearest class mean; "
        "logistic: cross-validated L-BFGS, with no epochs.",
    )
    refit: bool = Field(
        False, description="After scoring, refit a prototypes or logistic head on all splits."
    )
    trial: Trial | None = Field(None, description="Screen the backbone on a sample first.")

    epochs: PositiveInt = Field(30, description="Passes over the training split.")
    steps: PositiveInt | None = Field(None, description="Total training steps; overrides `epochs`.")
    epoch_steps: PositiveInt | None = Field(
        None, description="Steps per epoch, between validations; null: one pass."
    )
    batch_size: PositiveInt = Field(64, description="Images per step, summed over all GPUs.")
    optimizer: Literal["adamw", "muon", "sgd", "adagrad"] = Field(
        "adamw", description="adamw (Adam, when weight_decay is 0), muon, sgd or adagrad."
    )
    learning_rate: float = Field(1e-3, gt=0, description="Peak rate, reached after warm-up.")
    fine_tune_rate: float = Field(
        5e-5, gt=0, description="Peak learning rate of the backbone, with fine_tune."
    )
    momentum: float = Field(0.9, ge=0, lt=1, description="Momentum coefficient of sgd.")
    weight_decay: float = Field(0.01, ge=0, description="Decoupled; for kernels only.")
    schedule: Literal["cosine", "linear", "inverse_time", "constant"] = Field(
        "cosine", description="Learning rate decay: cosine, linear, inverse_time or constant."
    )
    rate_decay: float = Field(
        5e-4, ge=0, description="For inverse_time: the rate is divided by 1 + rate_decay x step."
    )
    warmup: float = Field(0.1, ge=0, lt=1, description="Fraction of the steps used for warm-up.")
    plateau: Plateau | None = Field(
        None, description="Reduce the rate when the validation loss plateaus."
    )
    label_smoothing: float = Field(
        0, ge=0, lt=1, description="Probability mass spread uniformly over all classes."
    )
    balance_classes: bool = Field(True, description="Sample every class equally often.")
    augment: Augment = Field(
        Augment(), description="Disables the feature cache of a frozen backbone."
    )
    patience: PositiveInt | None = Field(
        None, description="Stop after this many epochs without a lower validation loss."
    )
    stop_below: float | None = Field(
        None, gt=0, description="Stop once the validation loss is below this value."
    )
    keep: Literal["best", "last"] = Field(
        "best", description="Weights to keep: best (lowest validation loss) or last."
    )
    precision: Literal["auto", "float32", "mixed_float16", "mixed_bfloat16"] = Field(
        "auto",
        description="auto (mixed where it is faster), float32, mixed_float16, mixed_bfloat16.",
    )
    seed: int = Field(
        0, ge=0, lt=2**31, description="Seed for initialization, shuffling and augmentation."
    )

    @property
    def caches_features(self) -> bool:
        """Whether the backbone's output for an image is the same in every epoch."""
        return self.backbone is not None and not self.fine_tune and self.augment == Augment()

    @property
    def members(self) -> list[Self]:
        """One copy of this candidate per backbone of a concatenation."""
        names = split_backbone_names(self.backbone)
        return [self.model_copy(update={"backbone": name}) for name in names]

    @model_validator(mode="after")
    def _validate_combinations(self) -> Self:
        if self.backbone is None and (self.fine_tune or self.backbone_output):
            raise ValueError("fine_tune and backbone_output require a backbone, got backbone: null")
        if self.backbone == EMBEDDER and not self.caches_features:
            raise ValueError("backbone: embedder is frozen: disable fine_tune and augment")
        if self.backbone == EMBEDDER and (self.size or self.backbone_output):
            raise ValueError(
                "backbone: embedder requires size and backbone_output to be null, "
                f"got {self.size} and {self.backbone_output}"
            )
        if len(self.members) > 1 and (not self.caches_features or self.backbone_output):
            raise ValueError(
                f"backbone: {self.backbone} is a concatenation, which allows no fine_tune, augment "
                "or backbone_output"
            )
        has_no_epochs = self.classifier in ("prototypes", "logistic")
        if has_no_epochs and (self.layers or not self.caches_features):
            raise ValueError(
                f"classifier: {self.classifier} requires a backbone, with no fine_tune, layers or "
                "augment: use classifier: softmax"
            )
        if self.pooling == "flatten" and (self.classifier == "logistic" or len(self.members) > 1):
            raise ValueError("pooling: flatten requires one backbone, and no classifier: logistic")
        if self.refit and not has_no_epochs:
            raise ValueError(
                f"refit requires classifier: prototypes or logistic, got {self.classifier}"
            )
        if self.plateau and self.plateau.floor > self.learning_rate:
            raise ValueError(
                f"plateau.floor ({self.plateau.floor}) exceeds learning_rate ({self.learning_rate})"
            )
        if self.trial and not self.caches_features:
            raise ValueError(
                "trial requires a backbone, with no fine_tune or augment: set trial to null"
            )
        return self
