"""The `explain` command."""

import difflib
import logging
import unicodedata
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from serving.cli.options import DeviceOption, ModelOption
from serving.common.console import escape_control_characters
from serving.errors import ImageError, UserError

if TYPE_CHECKING:
    from serving.common.predictions import Prediction

logger = logging.getLogger(__name__)


def explain(
    image: Annotated[Path, typer.Argument(help="The image to explain.", readable=False)],
    model: ModelOption = None,
    output: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A .png or .jpg file. [default: ./NAME.explained.png]"),
    ] = None,
    label: Annotated[
        str | None, typer.Option(help="The label to explain. [default: the top label]")
    ] = None,
    face: Annotated[
        int | None,
        typer.Option(min=1, help="Face number, in predict's order. [default: the primary face]"),
    ] = None,
    device: DeviceOption = "auto",
) -> None:
    """Render a heat map of the image regions that influence a prediction."""
    from serving.common.file_names import truncate_name
    from serving.predictor import Predictor
    from serving.saliency import rendering
    from serving.saliency.occlusion import compute_saliency

    output = output or Path(f"{truncate_name(image.stem)}.explained.png")
    rendering.check_output_path(output)
    predictor = Predictor.load(model, device)
    logger.info("Model %s on %s.", model or predictor.path, predictor.engine.description)
    try:
        predictions, tensors = predictor.predict_image(image), predictor.load_tensors(image)
    except ImageError as error:
        raise UserError(f"{image}: {error}") from error
    index = _select_prediction_index(image, predictions, face)
    prediction, tensor = predictions[index], tensors[index]
    top_label = prediction.label or prediction.top[0].label
    label = top_label if label is None else _resolve_label(label, predictor.card.labels)

    saliency = compute_saliency(predictor, tensor, predictor.card.labels.index(label))
    # A multi-label model has one prediction per accepted label.
    accepted = {p.label: p.confidence for p in predictions if p.box == prediction.box and p.label}
    if accepted:
        title_label = label if label in accepted else top_label
        title = f"{title_label}, {accepted[title_label]:.1%}"
    else:
        title = f"unknown (nearest: {top_label})"
    view = rendering.load_model_view(image, predictor.card, tensor)
    rendering.save_image(rendering.render_side_by_side(view, saliency, title, label), output)
    logger.info("Prediction: %s. %s", title, rendering.format_legend(label))
    print(escape_control_characters(str(output)))


def _select_prediction_index(
    image: Path, predictions: list[Prediction], face_number: int | None
) -> int:
    from serving.faces.boxes import select_primary_face
    from serving.media.decoding import decode_image

    if predictions[0].status == "no_face":
        raise UserError(f"{image}: no face detected")
    boxes = [prediction.box for prediction in predictions if prediction.box]
    if face_number and not boxes:
        raise UserError(f"--face {face_number} requires a face model, got a whole-image model")
    if face_number and face_number > len(boxes):
        raise UserError(f"--face {face_number} exceeds the face count of {image}, {len(boxes)}")
    if face_number or len(boxes) < 2:
        return (face_number or 1) - 1
    index = select_primary_face(boxes, decode_image(image, min_side=1).full_size)
    logger.info(
        "%s has %d faces: using --face %d at %s.", image, len(boxes), index + 1, list(boxes[index])
    )
    return index


def _resolve_label(label: str, model_labels: list[str]) -> str:
    label = unicodedata.normalize("NFC", label)
    if label not in model_labels:
        matches = ", ".join(difflib.get_close_matches(label, model_labels, n=5, cutoff=0))
        raise UserError(f"--label {label}: not a label of the model; closest matches: {matches}")
    return label
