"""The self-contained HTML page of `facecli evaluate`."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from pipeline.artifacts.dataset import ManifestEntry
from pipeline.artifacts.scores import SplitPredictions
from pipeline.evaluation.tasks import get_task
from pipeline.reports import figures
from pipeline.reports.galleries import GALLERY_SIZE, THUMBNAIL_SIDE, Thumbnail
from pipeline.reports.rendering import render_template
from serving.errors import ImageError
from serving.media.decoding import ImageSource, decode_image


def render_evaluation_page(
    title: str,
    result: Mapping[str, Any],
    predictions: SplitPredictions,
    labels: Sequence[str],
    sources: Mapping[str, ImageSource],
    confidence_threshold: float | None,
) -> str:
    """`result` is the output of `--json`, and `sources` maps each path to its image."""
    gallery = []
    for error in result["worst_errors"][:GALLERY_SIZE]:
        with suppress(ImageError):  # The file changed after it was scored.
            image = decode_image(sources[error["path"]], THUMBNAIL_SIDE).image
            image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
            caption = f"{error['predicted_label']} ({error['confidence']:.0%})"
            entry = ManifestEntry(error["path"], error["label"])
            gallery.append(Thumbnail(image, entry, caption, is_error=True))
    is_single_label = not predictions.is_multi_label
    return render_template(
        "evaluation.html",
        title=title,
        result=result,
        task=get_task(predictions),
        error_gallery=gallery,
        confusion_chart=is_single_label and figures.plot_confusion_matrix(predictions, labels),
        reliability_chart=figures.plot_reliability_diagram(predictions),
        precision_chart=is_single_label
        and figures.plot_precision_against_coverage(predictions, confidence_threshold),
    )
