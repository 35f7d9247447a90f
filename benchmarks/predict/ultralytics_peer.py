"""Ultralytics with YOLO11n-cls, a cheaper network than EfficientNet-B0. Argument: DIRECTORY."""

import sys
import time

import numpy as np
from ultralytics import YOLO

# Weight values do not affect the run time.
model = YOLO("yolo11n-cls.yaml")
model.predict(np.zeros((224, 224, 3), np.uint8), imgsz=224, verbose=False)
start_time = time.perf_counter()
image_count = sum(1 for _ in model.predict(sys.argv[1], imgsz=224, stream=True, verbose=False))
print(image_count / (time.perf_counter() - start_time))
