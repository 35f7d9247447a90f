"""The `drift` command."""

import json
import logging

import typer

from serving.cli.exits import EXIT_CHECK_FAILED
from serving.cli.options import DeviceOption, InputPathsArgument, JsonOption, ModelOption

logger = logging.getLogger(__name__)

_MAX_PRINTED_LABELS = 10


def drift(
    paths: InputPathsArgument = None,
    model: ModelOption = None,
    as_json: JsonOption = False,
    device: DeviceOption = "auto",
) -> None:
    """Test whether unlabeled images differ from the model's data. Exit code 1 means drift."""
    from serving.batch.drift_check import check_drift
    from serving.cli.inputs import find_inputs, parse_paths
    from serving.common.project import Project
    from serving.common.tables import format_table
    from serving.media.discovery import ImageScanner
    from serving.predictor import Predictor
    from serving.registry.locator import locate_model

    inputs, input_count = find_inputs(parse_paths(paths), ImageScanner())
    predictor = Predictor(locate_model(model, Project.find()), device, with_embeddings=True)
    result = check_drift(predictor, inputs, input_count)
    if as_json:
        print(json.dumps(result))
    else:
        signals = [["SIGNAL", "P-VALUE", "DRIFT"]] + [
            [signal, f"{p_value:.2g}", "yes" if signal in result["drifted_signals"] else "no"]
            for signal, p_value in result["p_values"].items()
        ]
        labels = [["LABEL", "REFERENCE", "NEW"]] + [
            [row["label"] or "(unknown)", f"{row['reference']:.1%}", f"{row['new']:.1%}"]
            for row in result["label_mix"][:_MAX_PRINTED_LABELS]
        ]
        confidence = result["mean_confidence"]
        labels.append(["(mean confidence)", *(f"{value:.1%}" for value in confidence.values())])
        images = [["DISTANCE", "MOST DISTANT IMAGES"]] + [
            [f"{row['distance']:.2f}", row["path"]] for row in result["most_distant"]
        ]
        verdict = "Drift" if result["drift"] else "No drift"
        print(
            f"{verdict} in {result['images']} images, against {result['reference_images']} "
            f"reference images, at a false alarm rate of {result['false_alarm_rate']:.0%}.",
            *map(format_table, (signals, labels, images)),
            sep="\n\n",
        )
    if result["drift"]:
        raise typer.Exit(EXIT_CHECK_FAILED)
