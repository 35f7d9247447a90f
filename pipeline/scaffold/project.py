"""Creation of a Git and DVC project."""

import logging
import math
import re
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path

from ruamel.yaml import YAML

from pipeline.datasets.readers.dispatch import collect_labels
from pipeline.datasets.samples import is_multi_label
from pipeline.models.transfer import PRETRAINED
from pipeline.params.loading import validate_params
from pipeline.params.schema import Params
from pipeline.params.writing import render_params
from pipeline.paths import DATA, DATA_POINTER, PARAMS
from pipeline.repository import DVC_COMMAND, commit_paths, run_command
from pipeline.scaffold.data_import import ImportPlan, copy_images, estimate_image_side, inspect_data
from pipeline.scaffold.pretrained import copy_backbones, relocate_backbones
from pipeline.scaffold.recipes import get_template_directory, load_recipe
from pipeline.tracking.stage_dependencies import update_weight_dependencies
from serving.common.project import STAGES_FILE
from serving.errors import UserError
from serving.faces.weights import fetch_weights

logger = logging.getLogger(__name__)

_GITIGNORE = """\
/.facecli/
/build/
/data
/models
/reports
/mlflow.db*
/mlruns/
.*.partial*
*.explained.png
"""
_DVCIGNORE = ".DS_Store\n._*\nThumbs.db\ndesktop.ini\n"
_DISK_HEADROOM_BYTES = 500_000_000
_CHECKOUT_DEPENDENCIES = ("pipeline/", "serving/", "constraints.txt")


def create_project(
    directory: Path, data: Path | None, recipe: str, overrides: Sequence[str]
) -> None:
    """Without `data`, data/ starts empty, to be filled by `facecli review`."""
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise UserError(f"{directory}: already exists and is not empty: choose a new directory")
    if data and data.is_dir() and directory.resolve().is_relative_to(data.resolve()):
        raise UserError(f"{directory}: is inside --data {data}: choose a directory outside it")
    params, plan = _plan_project(directory, data, recipe, overrides)
    params, backbones = relocate_backbones(params)
    _check_disk_space(directory, plan, params)

    existed = directory.exists()
    try:
        _write_project(directory, params, plan, backbones)
    except BaseException:
        # The directory was empty, so it holds only files that this call wrote.
        shutil.rmtree(directory, ignore_errors=True)
        if existed:
            directory.mkdir(exist_ok=True)
        raise
    if data is None:
        logger.info("Created %s with no images.", directory)
        logger.info("Next: cd %s && facecli review IMAGE_DIRECTORY", shlex.quote(str(directory)))
        return
    image_count = sum(not sample.problem for sample in plan.samples)
    labels = sorted(collect_labels(plan.samples))
    names = ", ".join(labels[:5]) + (", ..." if len(labels) > 5 else "")
    logger.info(
        "Created %s with %d images in %d classes (%s).", directory, image_count, len(labels), names
    )
    if is_multi_label(plan.samples):
        logger.info("The data is multi-label: an image may have any number of these labels.")
    logger.info("Next: cd %s && dvc repro", shlex.quote(str(directory)))


def _plan_project(
    directory: Path, data: Path | None, recipe: str, overrides: Sequence[str]
) -> tuple[Params, ImportPlan]:
    origin = f"{PARAMS} (from --recipe and --set)"
    name = re.sub(r"[^\w-]+", "-", directory.resolve().name).strip("-") or "facecli"
    content = {"name": name, **load_recipe(recipe, overrides)}
    params = validate_params(content, origin)
    if params.faces.enabled:
        for key in ("detector", "embedder"):
            if not (reference := getattr(params.faces, key)).startswith("hf://"):
                fetch_weights(reference, f"faces.{key}")
    if data is None:
        return params, ImportPlan([], {})
    plan = inspect_data(data, params.preprocess, has_faces=params.faces.enabled)
    preprocess = content.setdefault("preprocess", {})
    if "size" not in preprocess:
        preprocess["size"] = estimate_image_side(plan.samples, max(params.preprocess.size))
    if plan.table_rows is not None:
        preprocess |= {"layout": "table", "path_column": None, "label_column": None}
        if is_multi_label(plan.samples):  # The generated table may list one label per image.
            preprocess["multi_label"] = True
    return validate_params(content, origin), plan


def _check_disk_space(directory: Path, plan: ImportPlan, params: Params) -> None:
    # DVC keeps a second copy of the images and of the shards.
    shard_bytes = len(plan.samples) * math.prod(params.preprocess.shape)
    required_bytes = 2 * (plan.total_bytes + shard_bytes) + _DISK_HEADROOM_BYTES
    existing_ancestor = next(
        path for path in (directory.resolve(), *directory.resolve().parents) if path.exists()
    )
    free_bytes = shutil.disk_usage(existing_ancestor).free
    if free_bytes < required_bytes:
        raise UserError(
            f"{directory}: insufficient disk space: about {required_bytes / 1e9:.1f} GB required, "
            f"{free_bytes / 1e9:.1f} GB free"
        )


def _write_project(
    directory: Path, params: Params, plan: ImportPlan, backbones: dict[Path, Path]
) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    run_command(directory, "git", "init", "--quiet")
    run_command(directory, *DVC_COMMAND, "init")
    (directory / ".dvc/config").write_text(
        "[core]\n    analytics = false\n    check_update = false\n"
    )
    (directory / ".dvcignore").write_text(_DVCIGNORE)
    (directory / ".gitignore").write_text(_GITIGNORE)
    (directory / PARAMS).write_text(render_params(params), encoding="utf-8")
    pretrained = [PRETRAINED.as_posix()] if backbones else []
    _write_stages(directory / STAGES_FILE, pretrained)
    copy_backbones(backbones, directory)
    update_weight_dependencies(directory / STAGES_FILE, params)
    (directory / DATA).mkdir()
    copy_images(plan, directory / DATA)
    logger.info("Versioning the images in %s.", DATA_POINTER)
    run_command(directory, *DVC_COMMAND, "add", str(DATA), *pretrained)
    commit_paths(directory, [Path()], f"Start {params.name}")


def _write_stages(path: Path, weight_paths: list[str]) -> None:
    """Write the checkout's stages, run by `facecli stage`, without the demo and code deps."""
    yaml = YAML()
    yaml.indent(mapping=2, sequence=4, offset=2)
    document = yaml.load(get_template_directory() / STAGES_FILE)
    stages = document["stages"]
    del stages["demo"]
    for entry in stages.values():
        stage = entry.get("do", entry)
        stage["cmd"] = stage["cmd"].replace("python -m pipeline.stages", "facecli stage")
        stage["deps"] = [
            name for name in stage["deps"] if not name.startswith(_CHECKOUT_DEPENDENCIES)
        ]
    stages["train"]["do"]["deps"] += weight_paths
    yaml.dump({"stages": stages, "plots": document["plots"]}, path)
