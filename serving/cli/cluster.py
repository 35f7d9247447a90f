"""The `cluster` command."""

import logging
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from serving.cli.exits import EXIT_PARTIAL_FAILURE
from serving.cli.options import (
    CacheOption,
    DetectorOption,
    DeviceOption,
    EmbedderOption,
    InputPathsArgument,
    ThresholdOption,
)

if TYPE_CHECKING:
    from serving.common.project import Project
    from serving.predictor import Predictor
    from serving.runtime.providers import DeviceName

logger = logging.getLogger(__name__)


def cluster(
    output_path: Annotated[
        Path, typer.Option("--into", metavar="DIR", help="Parent of the cluster directories.")
    ],
    paths: InputPathsArgument = None,
    detector: DetectorOption = None,
    embedder: EmbedderOption = None,
    threshold: ThresholdOption = None,
    min_faces: Annotated[int, typer.Option(min=1, help="Minimum faces per cluster.")] = 2,
    includes_all: Annotated[
        bool,
        typer.Option(
            "--all", help="Include known people, and faces that were deleted or dismissed."
        ),
    ] = False,
    device: DeviceOption = "auto",
    cache: CacheOption = True,
) -> None:
    """Cluster the new people in unlabeled images into directories to rename and train on."""
    from serving.batch.clusters import write_clusters
    from serving.batch.deleted_crops import clear_deleted_crops, update_deleted_crops
    from serving.batch.face_collection import (
        Exclusions,
        SkipReason,
        collect_new_faces,
        embed_deleted_groups,
        find_known_faces,
    )
    from serving.batch.library import load_library_files
    from serving.batch.manifest import OutputManifest
    from serving.batch.output_directory import open_output_directory
    from serving.batch.source_scanner import SourceImageScanner
    from serving.cli.inputs import find_inputs, parse_paths
    from serving.common.dismissals import read_dismissed_items
    from serving.common.items import ItemMap
    from serving.common.project import Project
    from serving.engine.face_reader import FaceReader
    from serving.faces.weights import resolve_face_config

    input_paths = parse_paths(paths)
    manifest = OutputManifest(output_path)
    scanner = SourceImageScanner(manifests=[manifest])
    inputs, _ = find_inputs(input_paths, scanner)
    project = Project.find()
    config = resolve_face_config(project, detector, embedder)
    if threshold is None:
        threshold = config.thresholds.cluster
    reader = FaceReader(config.detector, config.embedder, device, config.confidence)
    index_project, previous_entries = project if cache else None, list(manifest.entries.values())
    with open_output_directory(manifest, "--into", input_paths) as output_directory:
        logger.info("Embedder %s on %s.", config.embedder.name, reader.engine.description)
        deleted_crops = update_deleted_crops(
            output_directory.path, previous_entries, output_directory.list_entries()
        )
        predictor = None if includes_all else _load_face_model(project, device)
        library = load_library_files(reader, inputs, index_project)
        if includes_all:
            clear_deleted_crops(output_directory.path)
            exclusions = Exclusions()
        else:
            exclusions = Exclusions(
                find_known_faces(predictor, library, reader, index_project),
                read_dismissed_items(project),
                ItemMap((crop.key, crop) for crop in deleted_crops),
                embed_deleted_groups(deleted_crops, reader, index_project),
            )
        collection = collect_new_faces(library, exclusions, config.min_size, threshold, min_faces)
        sources_path = write_clusters(output_directory, collection)

    skipped_counts = collection.skipped_counts
    clustered_count = sum(face.cluster_id is not None for face in collection.faces)
    logger.info(
        "Processed %d images: %d faces in %d clusters, %d unclustered, %d smaller than %d pixels, "
        "%d of low quality.",
        len(collection.image_paths),
        clustered_count,
        collection.cluster_count,
        len(collection.faces) - clustered_count,
        skipped_counts[SkipReason.UNDERSIZED],
        config.min_size,
        skipped_counts[SkipReason.LOW_QUALITY],
    )
    if skipped_counts[SkipReason.KNOWN] or skipped_counts[SkipReason.DISMISSED]:
        logger.info(
            "Skipped %d faces of known people and %d deleted or dismissed faces: "
            "--all includes them.",
            skipped_counts[SkipReason.KNOWN],
            skipped_counts[SkipReason.DISMISSED],
        )
    for note in scanner.format_notes():
        logger.info("%s", note)
    if collection.cluster_count:
        logger.info("%s lists the source of each crop.", output_path / sources_path.name)
        instruction = "Rename each directory to its person's name, delete the others, then"
        if predictor:
            logger.info("%s copy them into data/ and run `dvc repro`.", instruction)
        else:
            logger.info("%s run:", instruction)
            logger.info("  %s", _format_init_command(output_path, detector, embedder))
    if library.errors:
        raise typer.Exit(EXIT_PARTIAL_FAILURE)


def _load_face_model(project: Project, device: DeviceName) -> Predictor | None:
    from serving.common.project import MODEL_FILE
    from serving.predictor import Predictor

    if not (path := project.root / MODEL_FILE).is_file():
        return None
    predictor = Predictor(path, device, min_confidence=0, is_lazy=True)
    return predictor if predictor.card.faces else None


def _format_init_command(data_directory: Path, detector: str | None, embedder: str | None) -> str:
    command = ["facecli", "init", "PROJECT", "--data", str(data_directory), "--recipe", "faces"]
    for key, reference in (("faces.detector", detector), ("faces.embedder", embedder)):
        if reference:
            value = reference if reference.startswith("hf://") else Path(reference).resolve()
            command += ["--set", f"{key}={value}"]
    return shlex.join(command)
