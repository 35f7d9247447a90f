"""Conversion between XMP areas, which ignore the EXIF orientation, and upright boxes."""

from dataclasses import dataclass

from serving.common.geometry import Box, contains_center

# Left, top, right and bottom, as fractions of the stored image's sides.
type Area = tuple[float, float, float, float]

_ASPECT_RATIO_TOLERANCE = 0.03


@dataclass(frozen=True)
class ImageGeometry:
    stored_size: tuple[int, int]
    orientation: int  # EXIF's, from 1 to 8

    @property
    def upright_size(self) -> tuple[int, int]:
        width, height = self.stored_size
        return (height, width) if self._is_transposed else (width, height)

    def to_box(self, area: Area) -> Box:
        left, top, right, bottom = self._flip(self._transpose(area))
        width, height = self.upright_size
        return (
            round(left * width),
            round(top * height),
            round(right * width),
            round(bottom * height),
        )

    def to_area(self, box: Box) -> Area:
        width, height = self.upright_size
        area = box[0] / width, box[1] / height, box[2] / width, box[3] / height
        return self._transpose(self._flip(area))

    def has_aspect_ratio(self, width: float, height: float) -> bool:
        """Return whether the stored or the upright image is a scaled `width` by `height` image."""
        return any(
            abs(size[0] * height - size[1] * width) <= _ASPECT_RATIO_TOLERANCE * size[1] * width
            for size in (self.stored_size, self.upright_size)
        )

    @property
    def _is_transposed(self) -> bool:
        return self.orientation >= 5

    def _transpose(self, area: Area) -> Area:
        left, top, right, bottom = area
        return (top, left, bottom, right) if self._is_transposed else area

    def _flip(self, area: Area) -> Area:
        """Apply the flips that follow the optional transposition."""
        left, top, right, bottom = area
        if self.orientation in (2, 3, 6, 7):
            left, right = 1 - right, 1 - left
        if self.orientation in (3, 4, 7, 8):
            top, bottom = 1 - bottom, 1 - top
        return left, top, right, bottom


def is_same_subject(first: Area, second: Area) -> bool:
    """Return whether either area contains the other's center. Programs differ in box margins."""
    return contains_center(first, second) or contains_center(second, first)
