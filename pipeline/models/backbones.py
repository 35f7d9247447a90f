"""Resolve a backbone name to its files and its input requirements, without TensorFlow."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from pipeline.artifacts.training_record import BACKBONE_WEIGHTS_FILE, TrainingRecord
from pipeline.models.families import TIMM, Config, Family, resolve_family
from pipeline.models.transfer import find_trained_directory, read_source_record
from pipeline.params.backbones import BACKBONES, HUB_PREFIX
from serving.common.files import FileSignature, compute_file_sha256, get_file_signature
from serving.common.hub import download_hub_file
from serving.errors import UserError

type Size = tuple[int, int]

WEIGHTS_FILE = "model.safetensors"
CONFIG_FILE = "config.json"
PREPROCESSOR_FILE = "preprocessor_config.json"


@dataclass(frozen=True)
class PretrainedBackbone:
    """A supported timm or Transformers checkpoint. Its weights are downloaded on first use."""

    name: str
    family: Family
    config: Config
    mean: list[float]
    std: list[float]
    fetch_file: Callable[[str], Path]

    @property
    def directory(self) -> Path:
        return self.fetch_file(WEIGHTS_FILE).parent

    @property
    def sha256(self) -> str:
        return _hash_weights(self.fetch_file(WEIGHTS_FILE))

    def resolve_input_size(self, requested_size: Size | None, stored_size: Size) -> Size:
        """Validate and return `requested_size`, or choose a square for images of `stored_size`."""
        patch_size = self.config.get("patch_size", 1)
        if requested_size is None:
            min_side, max_side = self.family.side_range or (self.config["image_size"],) * 2
            side = min(max_side, max(min_side, *stored_size))
            return (side - side % patch_size,) * 2
        height, width = requested_size
        if not self.family.is_resizable and not height == width == self.config["image_size"]:
            raise UserError(
                f"size: backbone {self.name} requires its training size "
                f"{self.config['image_size']}, got {list(requested_size)}: use null"
            )
        if self.family is not TIMM and (height != width or height % patch_size):
            raise UserError(
                f"size: backbone {self.name} requires a square whose side is a multiple of "
                f"{patch_size}, got {list(requested_size)}"
            )
        return requested_size


@dataclass(frozen=True)
class TrainedBackbone:
    """The hidden layers of a model that facecli trained."""

    directory: Path
    record: TrainingRecord

    @property
    def sha256(self) -> str:
        return _hash_weights(self.directory / BACKBONE_WEIGHTS_FILE)

    def resolve_input_size(self, requested_size: Size | None, stored_size: Size) -> Size:
        """Return the training size, which is the only one allowed."""
        training_size = self.record.input_shape[:2]
        if requested_size and requested_size != training_size:
            raise UserError(
                f"size: the backbone was trained at {list(training_size)}, "
                f"got {list(requested_size)}: use null"
            )
        return training_size


def fetch_backbone(name: str) -> PretrainedBackbone | TrainedBackbone:
    """Read and validate the configuration of the backbone `name`. No weights are downloaded."""
    if trained_directory := find_trained_directory(name):
        return TrainedBackbone(trained_directory, read_source_record(trained_directory))
    fetch_file = _create_file_fetcher(name)
    try:
        family, config = resolve_family(json.loads(fetch_file(CONFIG_FILE).read_bytes()))
        if family is TIMM:
            mean, std = config["pretrained_cfg"]["mean"], config["pretrained_cfg"]["std"]
        else:
            preprocessor = json.loads(fetch_file(PREPROCESSOR_FILE).read_bytes())
            mean, std = preprocessor["image_mean"], preprocessor["image_std"]
    except KeyError as error:
        raise UserError(f"backbone {name}: its configuration has no key {error}") from error
    except ValueError as error:
        raise UserError(f"backbone {name}: {error}") from error
    return PretrainedBackbone(name, family, config, mean, std, fetch_file)


def _create_file_fetcher(name: str) -> Callable[[str], Path]:
    """Return a function from a file name to its local path, for a hub model or a directory."""
    repository, _, revision = BACKBONES.get(name, name.removeprefix(HUB_PREFIX)).partition("@")
    file_list = f"{WEIGHTS_FILE}, {CONFIG_FILE} and, for Transformers, {PREPROCESSOR_FILE}"

    @cache
    def fetch_file(filename: str) -> Path:
        if name in BACKBONES or name.startswith(HUB_PREFIX):
            hint = f"put {file_list} in a directory, and set the candidate's backbone to it"
            return download_hub_file(repository, filename, revision or None, hint)
        path = Path(name).expanduser() / filename
        if not path.is_file():
            raise UserError(f"backbone {name}: {filename} does not exist: expected {file_list}")
        return path

    return fetch_file


def _hash_weights(path: Path) -> str:
    return _hash_file_version(path.resolve(), get_file_signature(path))


@cache
def _hash_file_version(path: Path, _signature: FileSignature) -> str:
    """Hash each version of a file once per process: SigLIP 2's has 1.5 GB."""
    return compute_file_sha256(path)
