"""A sequential Pillow and onnxruntime loop. Arguments: MODEL PATH."""

import sys
import time
from pathlib import Path

import numpy as np
import onnxruntime as ort
from PIL import Image

session = ort.InferenceSession(sys.argv[1], providers=["CPUExecutionProvider"])
_, height, width, _ = session.get_inputs()[0].shape
input_path = Path(sys.argv[2])
paths = sorted(input_path.rglob("*.*")) if input_path.is_dir() else [input_path]
start_time = time.perf_counter()
for path in paths:
    pixels = np.asarray(Image.open(path).convert("RGB").resize((width, height)))
    session.run(None, {"images": pixels[np.newaxis]})[0].argmax()
print(len(paths) / (time.perf_counter() - start_time))
