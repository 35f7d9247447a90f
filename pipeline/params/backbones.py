"""The backbone names that params.yaml accepts."""

import difflib
from pathlib import Path

from pydantic import ValidationInfo

EMBEDDER = "embedder"
BACKBONES = {
    "efficientnet_b0": "timm/efficientnet_b0.ra_in1k@1b5383e5f79cc0f7fc067e372f8f26a5fa73f26a",
    "resnet18": "timm/resnet18.a1_in1k@491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "resnet50": "timm/resnet50.a1_in1k@767268603ca0cb0bfe326fa87277f19c419566ef",
    "vgg16": "timm/vgg16.tv_in1k@b8d8aa2dd860af9233c8c67385a8097fd6c35d3f",
    "dinov2_small": "facebook/dinov2-small@ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "dinov2_base": "facebook/dinov2-base@f9e44c814b77203eaa57a6bdbbd535f21ede1415",
    "siglip2_base": "google/siglip2-base-patch16-224@75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2",
}
HUB_PREFIX = "hf://"
# The pydantic validation context for a record of a finished run. Its backbone directory may have
# been removed since, or be relative to another working directory.
STORED_RECORD_CONTEXT = {"is_stored_record": True}


def split_backbone_names(backbone: str | None) -> list[str]:
    """Return the members of a concatenation `A+B`. A directory's name may contain a plus sign."""
    if backbone is None:
        return []
    if Path(backbone).expanduser().is_dir():
        return [backbone]
    return [name.strip() for name in backbone.split("+")]


def check_backbone_name(backbone: str, info: ValidationInfo) -> str:
    """Return `backbone` if each member is a known name, a hub reference or a directory."""
    if info.context != STORED_RECORD_CONTEXT:
        names = split_backbone_names(backbone)
        if len(names) > 1 and not {"", EMBEDDER}.isdisjoint(names):
            raise ValueError(f"{backbone!r}: each side of + must be a backbone other than embedder")
        for name in names:
            _check_member_name(name)
    return backbone


def _check_member_name(name: str) -> None:
    known_names = [*BACKBONES, EMBEDDER]
    if name in known_names or name.startswith(HUB_PREFIX) or Path(name).expanduser().is_dir():
        return
    matches = difflib.get_close_matches(name.lower(), known_names, n=1)
    choices = f"use {', '.join(known_names)}, hf://OWNER/REPO, or a model or project directory"
    hint = f"did you mean {matches[0]}?" if matches else choices
    raise ValueError(f"{name!r} is neither a known backbone nor a directory: {hint}")
