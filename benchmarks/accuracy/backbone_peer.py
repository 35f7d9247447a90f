"""Compute embeddings with timm or Transformers, for backbone_parity. Runs in its own environment.

Argument: a directory with images.npy and cases.json. For each case it writes NAME.npy, and for a
case without published weights also a checkpoint directory NAME with random ones.
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
import transformers
from PIL import Image


def normalize_images(images: np.ndarray, size: int, mean: Any, std: Any) -> torch.Tensor:
    resized = np.stack([Image.fromarray(image).resize((size, size)) for image in images])
    return torch.tensor((resized / 255 - mean) / std, dtype=torch.float32).permute(0, 3, 1, 2)


def perturb_parameters(model: torch.nn.Module) -> None:
    """Move biases and scales off their initial 0 or 1, where a mapping error would not show."""
    for parameter in model.parameters():
        parameter += torch.randn_like(parameter) * (0.1 if parameter.ndim == 1 else 0.01)


def embed_with_timm(case: dict[str, Any], images: np.ndarray, directory: Path) -> torch.Tensor:
    is_published = "repository" in case
    name = f"hf-hub:{case['repository']}" if is_published else case["architecture"]
    model = timm.create_model(name, pretrained=is_published)
    config = model.pretrained_cfg
    pixels = normalize_images(images, case["size"], config["mean"], config["std"])
    if not is_published:
        perturb_parameters(model)
        # Realistic BatchNorm statistics keep the activations from vanishing or overflowing.
        torch.optim.swa_utils.update_bn([torch.cat([pixels, torch.randn_like(pixels)])], model)
        timm.models.save_for_hf(model, directory, safe_serialization=True)
    if name.startswith("densenet"):
        # keras-hub's stem pads as TensorFlow's "same" does, which shifts its windows by one pixel.
        stem = model.features
        stem.conv0.padding, stem.pool0.padding = (0, 0), 0
        stem.conv0 = torch.nn.Sequential(torch.nn.ZeroPad2d((2, 3, 2, 3)), stem.conv0)
        stem.pool0 = torch.nn.Sequential(torch.nn.ZeroPad2d((0, 1, 0, 1)), stem.pool0)
    return model.eval().forward_features(pixels).mean(dim=(2, 3))


def embed_with_transformers(
    case: dict[str, Any], images: np.ndarray, directory: Path
) -> torch.Tensor:
    if "repository" in case:
        repository, _, revision = case["repository"].partition("@")
        model = transformers.AutoModel.from_pretrained(repository, revision=revision or None)
        processor = transformers.AutoImageProcessor.from_pretrained(
            repository, revision=revision or None
        )
        mean, std = processor.image_mean, processor.image_std
    else:
        config = transformers.AutoConfig.from_model(case["architecture"], **case["config"])
        model, mean, std = transformers.AutoModel.from_config(config), [0.5] * 3, [0.25] * 3
        perturb_parameters(model)
        model.save_pretrained(directory)
        scaling = json.dumps({"image_mean": mean, "image_std": std})
        (directory / "preprocessor_config.json").write_text(scaling)
    model_type = model.config.model_type
    model = model.vision_model if model_type == "siglip" else model
    options = {} if model_type.startswith("dino") else {"interpolate_pos_encoding": True}
    output = model.eval()(normalize_images(images, case["size"], mean, std), **options)
    # The pooler of ViT and DeiT is an extra layer that their classifiers do not use.
    return output.last_hidden_state[:, 0] if model_type in ("vit", "deit") else output.pooler_output


if __name__ == "__main__":
    root = Path(sys.argv[1])
    torch.set_grad_enabled(False)
    for case_name, case in json.loads((root / "cases.json").read_text()).items():
        torch.manual_seed(0)
        embed = embed_with_timm if case["library"] == "timm" else embed_with_transformers
        embeddings = embed(case, np.load(root / "images.npy"), root / case_name)
        np.save(root / f"{case_name}.npy", embeddings.numpy())
