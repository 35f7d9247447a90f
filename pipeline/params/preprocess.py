"""The `preprocess:` section."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from pipeline.params.candidate import ImageSize
from pipeline.params.section import Section
from serving.media.resizing import ResizeRule

Layout = Literal["auto", "folders", "names", "table", "urls", "idx", "cifar", "casia", "voc"]
UnitInterval = Annotated[float, Field(ge=0, le=1)]


class Preprocess(Section):
    """How data/ is read, resized and split."""

    layout: Layout = Field(
        "auto", description="auto, folders, names, table, urls, idx, cifar, casia or voc."
    )
    path_column: str | None = Field(None, description="Path header of a label table; null: detect.")
    label_column: str | None = Field(
        None, description="Label header of a label table; null: detect."
    )
    multi_label: bool | None = Field(
        None,
        repr=False,
        description="Allow several labels per image; null: if a label table has them.",
    )
    classes: tuple[str, ...] | None = Field(
        None, min_length=2, description="Classes to include; null: all."
    )
    exclude: tuple[str, ...] | None = Field(None, description="Classes to exclude.")
    min_per_class: PositiveInt = Field(1, description="Exclude classes with fewer images.")
    max_per_class: PositiveInt | None = Field(
        None, description="Subsample classes with more images."
    )
    colour_only: bool = Field(False, description="Exclude grayscale images.")
    quota: PositiveInt | None = Field(None, description="Maximum total number of images.")
    crop: tuple[UnitInterval, UnitInterval, UnitInterval, UnitInterval] | None = Field(
        None, description="Left, top, right and bottom, as fractions of the image size."
    )
    size: ImageSize = Field((224, 224), description="Height and width of the model's input.")
    grey: bool = Field(False, description="Convert to single-channel grayscale.")
    resize: ResizeRule = Field("stretch", description="stretch, pad, or crop (discards the edges).")
    validation: float = Field(0.15, ge=0, lt=1, description="Validation fraction of each class.")
    test: float = Field(0.15, ge=0, lt=1, description="Test fraction of each class.")
    near_duplicates: bool | Literal["resized"] = Field(
        True,
        description="Keep near duplicates in one split. true: also mirrored, cropped or recolored; "
        "resized: only resized or recompressed; false: only identical files.",
    )
    seed: int = Field(0, ge=0, description="Changing the seed or a fraction reassigns the splits.")

    @property
    def shape(self) -> tuple[int, int, Literal[1, 3]]:
        return self.size[0], self.size[1], 1 if self.grey else 3

    @model_validator(mode="after")
    def _validate_split_fractions(self) -> Self:
        if self.validation + self.test >= 1:
            raise ValueError(f"validation ({self.validation}) + test ({self.test}) must be below 1")
        return self

    @model_validator(mode="after")
    def _validate_crop(self) -> Self:
        if self.crop and (self.crop[0] >= self.crop[2] or self.crop[1] >= self.crop[3]):
            raise ValueError(
                f"crop {list(self.crop)} is empty: expected [left, top, right, bottom] "
                "with left < right and top < bottom"
            )
        return self
