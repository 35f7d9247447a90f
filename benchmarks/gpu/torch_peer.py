"""PyTorch peers for GPU classification, with EfficientNet-B0 in fp16.

Usage: torch_peer.py PATH_LIST. Prints a JSON object of images/s by peer. The weights are random,
which does not affect the rate. Start-up and one warm-up pass are not timed.
"""

import json
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path

import torch
import torchvision
from PIL import Image
from torchvision.transforms.v2 import functional

SIZE = [224, 224]
MAX_SECONDS = 4


class ImageFiles(torch.utils.data.Dataset):
    def __init__(self, paths: list[str]) -> None:
        self.paths = paths

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> torch.Tensor:
        image = Image.open(self.paths[index]).convert("RGB")
        return functional.pil_to_tensor(image.resize(SIZE, Image.Resampling.BICUBIC))


def decode_with_nvjpeg(paths: list[str], batch_size: int) -> Iterator[torch.Tensor]:
    for start in range(0, len(paths), batch_size):
        files = [torchvision.io.read_file(path) for path in paths[start : start + batch_size]]
        images = torchvision.io.decode_jpeg(files, torchvision.io.ImageReadMode.RGB, device="cuda")
        bicubic = torchvision.transforms.InterpolationMode.BICUBIC
        yield torch.stack([functional.resize(image, SIZE, bicubic) for image in images])


@torch.inference_mode()
def measure_rate(network: Callable, batches: Iterable[torch.Tensor], warm_up_count: int) -> float:
    def classify(batch: torch.Tensor) -> int:
        pixels = batch.to("cuda", non_blocking=True).half() / 255
        return len(network(pixels.contiguous(memory_format=torch.channels_last)).argmax(1).cpu())

    batches = iter(batches)
    for batch in islice(batches, warm_up_count):
        classify(batch)
    image_count, start_time = 0, time.perf_counter()
    for batch in batches:
        image_count += classify(batch)
        if time.perf_counter() - start_time > MAX_SECONDS:
            break
    return image_count / (time.perf_counter() - start_time)


def main() -> None:
    paths = Path(sys.argv[1]).read_text().splitlines()
    batch_size = 8 if Path(paths[0]).stat().st_size > 1_000_000 else 64
    worker_count = len(os.sched_getaffinity(0))
    network = torchvision.models.efficientnet_b0().eval().half().cuda()
    network = network.to(memory_format=torch.channels_last)
    loader = torch.utils.data.DataLoader(
        ImageFiles(paths), batch_size, num_workers=worker_count, pin_memory=True, drop_last=True
    )
    # The first CUDA call is slow. Made inside the loop, it would let the loader prefetch untimed.
    measure_rate(network, [torch.zeros(batch_size, 3, *SIZE, dtype=torch.uint8)] * 3, 2)
    rates = {
        f"PyTorch {torch.__version__} DataLoader": measure_rate(network, loader, worker_count),
        f"torchvision {torchvision.__version__} nvJPEG": measure_rate(
            network, decode_with_nvjpeg(paths, batch_size), 2
        ),
    }
    print(json.dumps(rates))


if __name__ == "__main__":
    main()
