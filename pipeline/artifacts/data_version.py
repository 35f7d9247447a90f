"""The version of the images, as recorded in data.dvc."""

from pathlib import Path

from serving.common.yaml_files import read_yaml
from serving.errors import UserError


def read_data_version(pointer_path: Path) -> str | None:
    """Return DVC's hash of data/, or None if DVC has not hashed it yet."""
    match read_yaml(pointer_path):
        case {"outs": [{"path": _} as output, *_]} if isinstance(output.get("md5"), str | None):
            return output.get("md5")
    raise UserError(
        f"{pointer_path}: has no valid `outs` entry: restore it with Git, or run `dvc add data`"
    )
