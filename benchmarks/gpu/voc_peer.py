"""The VOC study in PyTorch, as an oracle for `voc-128` that shares no code with facecli.

Usage: voc_peer.py VOC_DIRECTORY NETWORK VARIANT SEED... Prints one JSON object per seed, with
the mean of the last four epochs. A seed draws the images of people, the split and the weights.
"""

import argparse
import json
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

CLASSES = ("person", "dog", "cat", "car")
MAX_CLASS_SIZE = 500
TRAIN_COUNT = 1233
SIZE = 128
BATCH_SIZE = 32
EPOCH_COUNT = 80
STEPS_PER_EPOCH = 125
AVERAGED_EPOCH_COUNT = 4
DEVICE = "cuda"


@dataclass(frozen=True)
class Variant:
    resampling: Image.Resampling = Image.Resampling.NEAREST
    pixel_divisor: int = 128
    fill_mode: str = "border"
    has_zoom_per_side: bool = True
    interpolation: str = "bilinear"  # of the augmentation


VARIANTS = {
    "study": Variant(),
    "nearest-augmentation": Variant(interpolation="nearest"),
    "recipe": Variant(Image.Resampling.BICUBIC, 255, "reflection", has_zoom_per_side=False),
}


def load_images(directory: Path, variant: Variant) -> tuple[Tensor, Tensor]:
    """Return the pixels and class of each image that has one class and lacks the other three."""
    lists = [(directory / f"ImageSets/Main/{c}_trainval.txt").read_text().split() for c in CLASSES]
    flags = np.array([words[1::2] for words in lists], int).T
    paths = np.array([directory / f"JPEGImages/{name}.jpg" for name in lists[0][::2]])
    is_kept = ((flags == 1).sum(1) == 1) & ((flags == -1).sum(1) == len(CLASSES) - 1)
    is_kept &= [path.exists() for path in paths]

    def load_image(path: Path) -> np.ndarray:
        return np.asarray(Image.open(path).convert("RGB").resize((SIZE, SIZE), variant.resampling))

    with ThreadPoolExecutor() as pool:
        pixels = np.stack(list(pool.map(load_image, paths[is_kept])))
    images = torch.tensor(pixels, device=DEVICE).permute(0, 3, 1, 2) / variant.pixel_divisor
    return images, torch.tensor(flags[is_kept].argmax(1), device=DEVICE)


def build_network(name: str) -> nn.Module:
    def build_block(width: int, *paddings: int) -> list[nn.Module]:
        pairs = ((nn.LazyConv2d(width, 3, padding=padding), nn.ReLU()) for padding in paddings)
        return [*(layer for pair in pairs for layer in pair), nn.MaxPool2d(2)]

    layers, hidden_width = build_block(32, 0), 0
    if name == "m1":
        layers, hidden_width = [*layers, *build_block(32, 0), *build_block(64, 0)], 64
    if name == "m2":
        blocks = ([*build_block(width, 1, 0), nn.Dropout(0.25)] for width in (32, 64, 64))
        layers, hidden_width = [layer for block in blocks for layer in block], 512
    hidden = [nn.LazyLinear(hidden_width), nn.ReLU(), nn.Dropout(0.5)] if hidden_width else []
    network = nn.Sequential(*layers, nn.Flatten(), *hidden, nn.LazyLinear(len(CLASSES)))
    network(torch.zeros(1, 3, SIZE, SIZE))
    for weight in network.parameters():
        (nn.init.xavier_uniform_ if weight.ndim > 1 else nn.init.zeros_)(weight)
    return network.to(DEVICE, memory_format=torch.channels_last)


def sample_transforms(count: int, variant: Variant) -> Tensor:
    """Return matrices from output to input coordinates, which run from -1 to 1."""
    samples = torch.rand(8, count, device=DEVICE) * 2 - 1
    angle, shear = samples[0] * math.radians(50), samples[1] * math.radians(0.2)
    zoom_x = (1 + 0.2 * samples[2]) * samples[4].sign()
    zoom_y = (1 + 0.2 * samples[3 if variant.has_zoom_per_side else 2]) * samples[5].sign()
    rotation = torch.stack([angle.cos(), -angle.sin(), angle.sin(), angle.cos()], 1)
    first_row = [zoom_x, -zoom_y * shear.sin(), 0.4 * samples[6]]
    second_row = [torch.zeros_like(zoom_x), zoom_y * shear.cos(), 0.4 * samples[7]]
    return rotation.view(-1, 2, 2) @ torch.stack(first_row + second_row, 1).view(-1, 2, 3)


class Run:
    """One seed. Its step is a CUDA graph on its own stream, so that several runs overlap."""

    def __init__(
        self, name: str, variant: Variant, seed: int, images: Tensor, classes: Tensor
    ) -> None:
        torch.manual_seed(seed)
        self.seed, self.variant, self.images, self.classes = seed, variant, images, classes
        members = [torch.where(classes == index)[0] for index in range(len(CLASSES))]
        sampled = [shuffle_rows(indices)[:MAX_CLASS_SIZE] for indices in members]
        train, self.validation = shuffle_rows(torch.cat(sampled)).tensor_split([TRAIN_COUNT])
        count = EPOCH_COUNT * STEPS_PER_EPOCH * BATCH_SIZE
        passes = [shuffle_rows(train) for _ in range(math.ceil(count / TRAIN_COUNT))]
        self.batches = torch.cat(passes)[:count].view(-1, BATCH_SIZE)
        self.transforms = sample_transforms(count, variant).view(-1, BATCH_SIZE, 2, 3)
        self.step = torch.zeros(1, dtype=torch.long, device=DEVICE)
        self.accuracies = torch.zeros(len(self.batches), device=DEVICE)
        axis = torch.linspace(-1, 1, SIZE, device=DEVICE)
        self.grid_x, self.grid_y = axis.view(1, 1, -1, 1), axis.view(1, -1, 1, 1)
        self.network = build_network(name)
        self.optimizer = torch.optim.Adam(
            self.network.parameters(), eps=1e-7, fused=True, capturable=True
        )
        self.history: list[Tensor] = []
        self.stream, self.graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(self.stream):
            self.train_batch()  # The optimizer's state must exist before the capture.
        with torch.cuda.graph(self.graph, stream=self.stream):
            self.train_batch()

    def augment_images(self, images: Tensor, transforms: Tensor) -> Tensor:
        x, y, offset = transforms[:, None, None].unbind(-1)
        grid = x * self.grid_x + y * self.grid_y + offset
        modes = self.variant.interpolation, self.variant.fill_mode
        images = functional.grid_sample(images, grid, *modes, align_corners=True)
        return images.contiguous(memory_format=torch.channels_last)

    def train_batch(self) -> None:
        indices, transforms = self.batches[self.step][0], self.transforms[self.step][0]
        logits = self.network(self.augment_images(self.images[indices], transforms))
        self.optimizer.zero_grad()
        functional.cross_entropy(logits, self.classes[indices]).backward()
        self.optimizer.step()
        accuracy = (logits.argmax(1) == self.classes[indices]).float().mean()
        self.accuracies.index_copy_(0, self.step, accuracy[None])
        self.step += 1

    @torch.no_grad()
    def record_epoch(self, step: int) -> None:
        images, classes = self.images[self.validation], self.classes[self.validation]
        augmented = self.augment_images(images, sample_transforms(len(images), self.variant))
        logits, augmented_logits = map(self.network.eval(), (images, augmented))
        metrics = [
            self.accuracies[step - STEPS_PER_EPOCH : step].mean(),
            (logits.argmax(1) == classes).float().mean(),
            functional.cross_entropy(logits, classes),
            (augmented_logits.argmax(1) == classes).float().mean(),
        ]
        self.history.append(torch.stack(metrics))

    def summarize_history(self) -> dict[str, float]:
        history = torch.stack(self.history)
        names = ("train_accuracy", "accuracy", "loss", "augmented_accuracy")
        means = dict(zip(names, history[-AVERAGED_EPOCH_COUNT:].mean(0).tolist(), strict=True))
        return {"seed": self.seed, **means, "max_accuracy": history[:, 1].max().item()}


def shuffle_rows(rows: Tensor) -> Tensor:
    return rows[torch.randperm(len(rows), device=DEVICE)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("network", choices=("m0", "m1", "m2"))
    parser.add_argument("variant", choices=VARIANTS)
    parser.add_argument("seeds", type=int, nargs="+")
    arguments = parser.parse_args()
    variant = VARIANTS[arguments.variant]
    images, classes = load_images(arguments.directory, variant)
    runs = [Run(arguments.network, variant, seed, images, classes) for seed in arguments.seeds]
    for step in range(2, EPOCH_COUNT * STEPS_PER_EPOCH + 1):
        for run in runs:
            with torch.cuda.stream(run.stream):
                run.graph.replay()
                if step % STEPS_PER_EPOCH == 0:
                    run.record_epoch(step)
    torch.cuda.synchronize()
    for run in runs:
        labels = {"network": arguments.network, "variant": arguments.variant}
        print(json.dumps(labels | run.summarize_history()))


if __name__ == "__main__":
    main()
