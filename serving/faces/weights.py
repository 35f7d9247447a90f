"""Resolution of the face detector, the face embedder and the settings that accompany them."""

import re
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import BaseModel, Field, PositiveInt, ValidationError

from serving.common.files import compute_file_sha256
from serving.common.hub import download_hub_file
from serving.common.project import Project
from serving.common.yaml_files import read_yaml
from serving.errors import UserError
from serving.faces.detection import DEFAULT_CONFIDENCE, DEFAULT_MIN_SIZE

DEFAULT_DETECTOR = (
    "hf://opencv/face_detection_yunet@3cc26e7f1014a5ee5d74a42acee58bafc9d0a310"
    "/face_detection_yunet_2023mar.onnx"
)
DEFAULT_EMBEDDER = (
    "hf://opencv/face_recognition_sface@3d7082438a6e4551e840c9b2bb60b71e8da4b524"
    "/face_recognition_sface_2021dec.onnx"
)

_SHA256_BY_REFERENCE = {
    DEFAULT_DETECTOR: "8f2383e4dd3cfbb4553ea8718107fc0423210dc964f9f4280604804ed2552fa4",
    DEFAULT_EMBEDDER: "0ba9fbfa01b5270c96627c4ef784da859931e02f04419c829e83484087c34e79",
}
_HUB_REFERENCE = re.compile(
    r"hf://(?P<repository>[^/@]+/[^/@]+)@(?P<revision>[^/]+)/(?P<filename>.+)"
)

SimilarityThreshold = Annotated[float, Field(gt=0, lt=1)]


class Thresholds(NamedTuple):
    """The cosine similarity thresholds of one embedder."""

    verify: float  # one face against one other face
    min_unknown: float  # one face against every known person; export can only raise it
    cluster: float  # every face against every other face


# Selected by `python -m benchmarks.faces.thresholds`.
SFACE_THRESHOLDS = Thresholds(verify=0.33, min_unknown=0.46, cluster=0.5)
# For an embedder with no configured thresholds. High values favor false rejects over false accepts.
FALLBACK_THRESHOLDS = Thresholds(verify=0.5, min_unknown=0.55, cluster=0.6)


class FaceConfig(NamedTuple):
    """The resolved settings for detecting and comparing faces without a trained model."""

    detector: Path
    embedder: Path
    confidence: float
    min_size: int
    thresholds: Thresholds


class _ProjectFaceParams(BaseModel):
    """The keys of the `faces` section that inference reads. Other keys are ignored."""

    detector: str | None = None
    embedder: str | None = None
    confidence: float = Field(DEFAULT_CONFIDENCE, gt=0, lt=1)
    min_size: PositiveInt = DEFAULT_MIN_SIZE
    verify_threshold: SimilarityThreshold | None = None
    min_unknown_threshold: SimilarityThreshold | None = None
    cluster_threshold: SimilarityThreshold | None = None


def resolve_face_config(
    project: Project, detector: str | None = None, embedder: str | None = None
) -> FaceConfig:
    """Resolve each setting from the arguments, then the project's params.yaml, then the defaults.

    `detector` and `embedder` are paths or hub references. The project's thresholds apply only to
    the project's embedder, because similarities are not comparable between embedders.
    """
    params = _read_face_params(project)

    def resolve_path(role: str, override: str | None, configured: str | None, default: str) -> Path:
        if configured and not override:
            return fetch_weights(configured, f"faces.{role}", project.root)
        return fetch_weights(override or default, f"--{role}")

    detector_path = resolve_path("detector", detector, params.detector, DEFAULT_DETECTOR)
    embedder_path = resolve_path("embedder", embedder, params.embedder, DEFAULT_EMBEDDER)
    thresholds = get_thresholds(embedder_path)
    project_embedder = params.embedder or DEFAULT_EMBEDDER
    project_embedder_path = project.root / Path(project_embedder).expanduser()
    if (
        not embedder
        or embedder == project_embedder
        or embedder_path.resolve() == project_embedder_path.resolve()
    ):
        thresholds = Thresholds(
            verify=params.verify_threshold or thresholds.verify,
            min_unknown=params.min_unknown_threshold or thresholds.min_unknown,
            cluster=params.cluster_threshold or thresholds.cluster,
        )
    return FaceConfig(detector_path, embedder_path, params.confidence, params.min_size, thresholds)


def get_thresholds(embedder: Path) -> Thresholds:
    """Return the default thresholds for the embedder file, which is identified by its SHA-256."""
    is_sface = compute_file_sha256(embedder) == _SHA256_BY_REFERENCE[DEFAULT_EMBEDDER]
    return SFACE_THRESHOLDS if is_sface else FALLBACK_THRESHOLDS


def get_min_unknown_threshold(embedder: Path, configured: float | None = None) -> float:
    """Return `configured`, the value of `faces.min_unknown_threshold`, or else the default."""
    return configured or get_thresholds(embedder).min_unknown


def fetch_weights(reference: str, key: str, base_directory: Path = Path()) -> Path:
    """Return the local file for a path or a hub reference, downloading it if necessary.

    `key` is the setting that `reference` came from, for error messages. A relative path is
    resolved against `base_directory`.
    """
    if not reference.startswith("hf://"):
        path = base_directory / Path(reference).expanduser()
        if not path.is_file():
            raise UserError(
                f"{reference}: no such file: set {key} to an .onnx file "
                "or to hf://OWNER/REPO@REVISION/FILE"
            )
        return path
    match = _HUB_REFERENCE.fullmatch(reference)
    if not match:
        raise UserError(f"{key}: expected hf://OWNER/REPO@REVISION/FILE, got {reference}")
    hint = f"download it manually and set {key} to its path"
    path = download_hub_file(match["repository"], match["filename"], match["revision"], hint)
    expected_sha256 = _SHA256_BY_REFERENCE.get(reference)
    if expected_sha256 and (actual_sha256 := compute_file_sha256(path)) != expected_sha256:
        raise UserError(
            f"{path.resolve()}: checksum mismatch: expected SHA-256 {expected_sha256}, got "
            f"{actual_sha256}: delete the file and retry, or set {key} to a valid copy of "
            f"{match['filename']}"
        )
    return path


def _read_face_params(project: Project) -> _ProjectFaceParams:
    path = project.params_path
    section = read_yaml(path).get("faces") if path.is_file() and path.stat().st_size else None
    try:
        return _ProjectFaceParams.model_validate(section or {})
    except ValidationError as error:
        detail = error.errors()[0]
        key = ".".join(map(str, ("faces", *detail["loc"])))
        reason = detail["msg"] if detail["loc"] else "expected a mapping"
        raise UserError(f"{path}: {key}: {reason}, got {detail['input']!r}") from error
