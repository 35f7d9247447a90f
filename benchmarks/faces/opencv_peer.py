"""OpenCV's YuNet and SFace classes, as its face tutorial uses them.

opencv_peer.py DETECTOR EMBEDDER LOOP_COUNT SEARCH_SIDE DIRECTORY

LOOP_COUNT threads share the cores. Unless SEARCH_SIDE is 0, detection runs on a copy whose long
search_side has that many pixels. Prints the face count and the rate in images/s, excluding warm-up.
"""

import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2

detector, embedder, directory = sys.argv[1], sys.argv[2], sys.argv[5]
loop_count, search_side = map(int, sys.argv[3:5])
thread_state = threading.local()


def embed_faces(path: Path) -> int:
    if not hasattr(thread_state, "detector"):
        thread_state.detector = cv2.FaceDetectorYN.create(detector, "", (320, 320), 0.7)
        thread_state.recognizer = cv2.FaceRecognizerSF.create(embedder, "")
    image = search_image = cv2.imread(str(path))
    scale = search_side / max(image.shape) if search_side else 1
    if search_side:
        search_image = cv2.resize(image, None, fx=scale, fy=scale)
    if tuple(thread_state.detector.getInputSize()) != search_image.shape[1::-1]:
        thread_state.detector.setInputSize(search_image.shape[1::-1])
    _, faces = thread_state.detector.detect(search_image)
    faces = [] if faces is None else faces / scale
    for face in faces:
        thread_state.recognizer.feature(thread_state.recognizer.alignCrop(image, face))
    return len(faces)


cv2.setNumThreads(len(os.sched_getaffinity(0)) // loop_count)
paths = sorted(Path(directory).glob("*.jpg"))
with ThreadPoolExecutor(loop_count) as pool:
    list(pool.map(embed_faces, paths[:loop_count]))
    start_time = time.perf_counter()
    face_count = sum(pool.map(embed_faces, paths))
    print(face_count, len(paths) / (time.perf_counter() - start_time))
