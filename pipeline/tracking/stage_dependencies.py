"""Declaration of local weight files as stage dependencies.

DVC compares only the text of a parameter, so it cannot detect that the file behind
`faces.embedder` was replaced. dvc.yaml cannot interpolate these parameters into `deps` either,
because they may be hub references.
"""

import logging
from pathlib import Path

from ruamel.yaml import YAML

from pipeline.params.backbones import BACKBONES, EMBEDDER, HUB_PREFIX, split_backbone_names
from pipeline.params.schema import Params
from serving.common.files import write_atomically

logger = logging.getLogger(__name__)

_MARKER = "# Local weights from params.yaml."


def update_weight_dependencies(stages_file: Path, params: Params) -> None:
    """Make the marked `deps` in `stages_file` match the local weights that `params` names."""
    yaml = YAML()
    yaml.indent(mapping=2, sequence=4, offset=2)
    yaml.preserve_quotes, yaml.width = True, 4096
    document = yaml.load(stages_file)
    is_modified = False
    for name, paths in _find_local_weights(params, stages_file.parent).items():
        entry = document["stages"].get(name, {})
        dependencies = entry.get("do", entry).get("deps")
        if dependencies is None:
            continue
        for index, comments in sorted(dependencies.ca.items.items(), reverse=True):
            if comments[0] and _MARKER in comments[0].value and dependencies[index] not in paths:
                del dependencies[index]
                is_modified = True
        for path in paths:
            if not any(Path(path).is_relative_to(dependency) for dependency in dependencies):
                dependencies.append(path)
                dependencies.yaml_add_eol_comment(_MARKER, len(dependencies) - 1, column=0)
                logger.info("Added %s to the deps of %s in %s.", path, name, stages_file.name)
                is_modified = True
    if is_modified:
        with write_atomically(stages_file) as temporary_path:
            yaml.dump(document, temporary_path)


def _find_local_weights(params: Params, root: Path) -> dict[str, list[str]]:
    """Return the existing local weight paths of each stage."""
    backbones = (
        name
        for candidate in params.models.values()
        for name in split_backbone_names(candidate.backbone)
    )
    references = {
        "preprocess": [params.faces.detector, params.faces.embedder] * params.faces.enabled,
        "train": [name for name in backbones if name not in (*BACKBONES, EMBEDDER)],
    }
    weights = {}
    for stage, names in references.items():
        paths = (Path(name).expanduser() for name in names if not name.startswith(HUB_PREFIX))
        # A directory without config.json is a trained model, which `require_dependency` checks.
        weights[stage] = [
            path.as_posix()
            for path in paths
            if (root / path).is_file() or (root / path / "config.json").is_file()
        ]
    return weights
