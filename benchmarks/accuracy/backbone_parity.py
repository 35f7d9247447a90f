"""Compare each backbone's ONNX embeddings with its publisher's implementation in PyTorch.

Named backbones use their published weights. Every other family uses random weights that timm or
Transformers saved. Usage: python -m benchmarks.accuracy.backbone_parity [CASE...]
"""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.harness.environments import prepare_peer_python
from benchmarks.harness.paths import CATS_AND_DOGS, WORK_DIRECTORY
from pipeline.params.backbones import BACKBONES, HUB_PREFIX
from pipeline.params.candidate import Candidate
from serving.common.vectors import l2_normalize
from serving.runtime.session import Session

MAX_RELATIVE_ERROR = 1e-3
# keras-hub resizes DINOv2's position embeddings with the bicubic coefficient -0.5, and PyTorch with
# -0.75. Stored heads depend on the former. The cases at 518 pixels need no resize.
MAX_RESIZED_DINOV2_ERROR = 3e-2

_SMALL_ENCODER = {
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 256,
    "image_size": 64,
    "patch_size": 8,
}
_SMALL_SWIN = {"image_size": 96, "embed_dim": 24, "depths": [2, 2], "num_heads": [2, 4]}
_TIMM_ARCHITECTURES = (
    "resnetv2_50",
    "efficientnet_lite0",
    "densenet121",
    "mobilenetv3_small_100",
    "mobilenetv3_large_100",
    "cspresnext50",
    "darknet53",
)


def _describe_published(repository: str, size: int = 224) -> dict[str, Any]:
    library = "timm" if repository.startswith("timm/") else "transformers"
    return {"library": library, "repository": repository, "size": size}


def _describe_random(model_type: str, config: dict[str, Any]) -> dict[str, Any]:
    return {"library": "transformers", "architecture": model_type, "config": config, "size": 96}


CASES = {
    **{name: _describe_published(repository) for name, repository in BACKBONES.items()},
    "siglip2_base_160": _describe_published(BACKBONES["siglip2_base"], 160),
    "dinov2_small_518": _describe_published(BACKBONES["dinov2_small"], 518),
    "dinov2_base_518": _describe_published(BACKBONES["dinov2_base"], 518),
    "vit_base": _describe_published("google/vit-base-patch16-224"),
    **{
        model_type: _describe_random(model_type, _SMALL_ENCODER)
        for model_type in ("vit", "deit", "dinov2_with_registers", "dinov3_vit")
    },
    "siglip_vision_model": _describe_random("siglip_vision_model", _SMALL_ENCODER),
    "swin": _describe_random("swin", _SMALL_SWIN | {"window_size": 6}),
    **{name: {"library": "timm", "architecture": name, "size": 96} for name in _TIMM_ARCHITECTURES},
}


def write_inputs(directory: Path, case_names: list[str]) -> None:
    paths = [CATS_AND_DOGS / f"{kind}.{i}.jpg" for kind in ("cat", "dog") for i in (0, 1)]
    directory.mkdir(parents=True, exist_ok=True)
    np.save(directory / "images.npy", [Image.open(path).resize((224, 224)) for path in paths])
    (directory / "cases.json").write_text(json.dumps({name: CASES[name] for name in case_names}))


def compare_embeddings(directory: Path, name: str) -> bool:
    """Print the case's worst error over the images, and return whether it is within the limit."""
    from pipeline.models.conversion import convert_backbone
    from pipeline.models.network import build_backbone

    case = CASES[name]
    size = (case["size"], case["size"])
    images = np.stack([Image.fromarray(x).resize(size) for x in np.load(directory / "images.npy")])
    backbone = HUB_PREFIX + case["repository"] if "repository" in case else str(directory / name)
    graph = convert_backbone(build_backbone(Candidate(backbone=backbone, size=size), (*size, 3)))
    actual = Session(graph.SerializeToString(), "cpu").run(images)[0]
    expected = np.load(directory / f"{name}.npy")
    error = (np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()
    cosine = (l2_normalize(actual) * l2_normalize(expected)).sum(axis=1).min()
    print(f"{name}: relative L2 error {error:.1e}, cosine similarity {cosine:.6f}", flush=True)
    is_resized_dinov2 = name in ("dinov2_small", "dinov2_base")
    return bool(error <= (MAX_RESIZED_DINOV2_ERROR if is_resized_dinov2 else MAX_RELATIVE_ERROR))


def main() -> None:
    case_names, directory = sys.argv[1:] or list(CASES), WORK_DIRECTORY / "backbone_parity"
    write_inputs(directory, case_names)
    python = prepare_peer_python("pytorch", "torch", "torchvision", "transformers", "timm")
    subprocess.run([python, Path(__file__).with_name("backbone_peer.py"), directory], check=True)
    if failed_names := [name for name in case_names if not compare_embeddings(directory, name)]:
        sys.exit(f"relative L2 error exceeds its limit: {', '.join(failed_names)}")


if __name__ == "__main__":
    main()
