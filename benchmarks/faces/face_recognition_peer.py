"""face_recognition with one process per core, as its CLI runs with `--cpus -1`.

face_recognition_peer.py DIRECTORY

Prints the face count and the rate in images/s, excluding model loading.
"""

import multiprocessing
import os
import sys
import time
from pathlib import Path

import face_recognition
import numpy as np
from PIL import Image


def embed_faces(path: Path) -> int:
    image = Image.fromarray(face_recognition.load_image_file(path))
    image.thumbnail((1600, 1600), Image.Resampling.LANCZOS)  # as its CLI does
    return len(face_recognition.face_encodings(np.array(image)))


paths = sorted(Path(sys.argv[1]).glob("*.jpg"))
with multiprocessing.get_context("fork").Pool(len(os.sched_getaffinity(0))) as pool:
    start_time = time.perf_counter()
    face_count = sum(pool.imap_unordered(embed_faces, paths))
    print(face_count, len(paths) / (time.perf_counter() - start_time))
