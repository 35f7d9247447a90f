"""Generated input directories. Each is written once and then reused."""

import shutil
from collections.abc import Callable, Iterable
from functools import wraps
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from benchmarks.harness.paths import CATS_AND_DOGS, CIFAR, GROUP_IMAGES, LFW, WORK_DIRECTORY
from serving.common.files import write_atomically

_LARGE_SIZE = (4000, 3000)
_GROUP_SIZE = (4032, 3024)

type DirectoryWriter = Callable[[Path, int], None]


def cache_directory(name: str) -> Callable[[DirectoryWriter], Callable[[int], Path]]:
    """Turn `write(directory, count)` into a function of `count` that returns the directory."""

    def decorate(write: DirectoryWriter) -> Callable[[int], Path]:
        @wraps(write)
        def get_directory(count: int) -> Path:
            directory = WORK_DIRECTORY / "inputs" / f"{name}-{count}"
            if not directory.exists():
                with write_atomically(directory) as temporary_directory:
                    temporary_directory.mkdir()
                    write(temporary_directory, count)
            return directory

        return get_directory

    return decorate


@cache_directory("large")
def prepare_large_images(directory: Path, count: int) -> None:
    """Upscale real images to 12 MP, with sensor noise that makes each JPEG about 3 MB."""
    noise = np.random.default_rng(0).normal(0, 4, (*_LARGE_SIZE[::-1], 1)).astype(np.int16)
    for index, source in enumerate(sample_evenly(CATS_AND_DOGS.rglob("*.jpg"), count)):
        pixels = np.asarray(Image.open(source).convert("RGB").resize(_LARGE_SIZE)) + noise
        image = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
        image.save(directory / f"{index:04}.jpg", quality=92)


@cache_directory("small")
def prepare_small_images(directory: Path, count: int) -> None:
    """Copy original cats-and-dogs JPEGs."""
    _copy_jpeg_sample(CATS_AND_DOGS, directory, count)


@cache_directory("tiny")
def prepare_tiny_images(directory: Path, count: int) -> None:
    """Repeat CIFAR-10's 32 px PNGs, with 1,000 files per subdirectory."""
    for index, source in enumerate(islice(cycle(sorted(CIFAR.rglob("*.png"))), count)):
        (subdirectory := directory / f"{index // 1000:03}").mkdir(exist_ok=True)
        shutil.copyfile(source, subdirectory / f"{index:06}.png")


@cache_directory("crops")
def prepare_random_crops(directory: Path, count: int) -> None:
    """Write distinct random crops of the cats and dogs, with one subdirectory per label."""
    rng = np.random.default_rng(0)
    for index, source in enumerate(islice(cycle(sorted(CATS_AND_DOGS.rglob("*.jpg"))), count)):
        image = Image.open(source).convert("RGB")
        relative_box = rng.uniform(0, 0.2, 4) * [1, 1, -1, -1] + [0, 0, 1, 1]
        (subdirectory := directory / source.name[:3]).mkdir(exist_ok=True)
        crop = image.crop(tuple(relative_box * np.tile(image.size, 2)))
        crop.save(subdirectory / f"{index:06}.jpg", quality=90)


@cache_directory("lfw")
def prepare_lfw_images(directory: Path, count: int) -> None:
    """Copy LFW images into one flat directory."""
    _copy_jpeg_sample(LFW, directory, count)


@cache_directory("lfw-per-person")
def prepare_lfw_dataset(directory: Path, count: int) -> None:
    """Copy the first `count` images of each LFW person."""
    for person_directory in LFW.iterdir():
        copy_labeled_images(sorted(person_directory.iterdir())[:count], directory)


@cache_directory("groups")
def prepare_group_images(directory: Path, count: int) -> None:
    """Upscale four group images to 12 MP, with distinct noise so that no two files are equal."""
    for index, source in enumerate(islice(cycle(sorted(GROUP_IMAGES.glob("*.jpg"))), count)):
        upscaled = ImageOps.pad(Image.open(source), _GROUP_SIZE, Image.Resampling.BICUBIC)
        noise = np.random.default_rng(index).integers(-6, 7, (*_GROUP_SIZE[::-1], 1), np.int16)
        pixels = (np.asarray(upscaled) + noise).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(directory / f"{index:03}.jpg", quality=90)


def sample_evenly(paths: Iterable[Path], count: int) -> list[Path]:
    ordered = sorted(paths)
    return ordered[:: len(ordered) // count][:count]


def copy_labeled_images(paths: Iterable[Path], destination: Path) -> None:
    """Copy each image into a subdirectory with the name of its parent, which is its label."""
    for path in paths:
        (destination / path.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, destination / path.parent.name / path.name)


def _copy_jpeg_sample(source_directory: Path, directory: Path, count: int) -> None:
    for source in sample_evenly(source_directory.rglob("*.jpg"), count):
        shutil.copyfile(source, directory / source.name)
