"""The same model served by LitServe, in an environment without facecli.

It follows LitServer's documentation: one worker per core, and the fast queue.
"""

import argparse
import json
import os
from typing import Any

import litserve
import numpy as np
import onnxruntime
from fastapi import Request
from PIL import Image, ImageOps


class OnnxClassifierApi(litserve.LitAPI):
    def __init__(self, model: str, batch_size: int, draft: bool) -> None:
        super().__init__(max_batch_size=batch_size, batch_timeout=0.005 if batch_size > 1 else 0.0)
        self.model_path = model
        self.draft = draft

    def setup(self, device: str) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # The workers already use every core.
        self.session = onnxruntime.InferenceSession(self.model_path, options)
        self.card = json.loads(self.session.get_modelmeta().custom_metadata_map["facecli"])

    def decode_request(self, request: Request) -> np.ndarray:
        width, height, channels = (self.card[key] for key in ("width", "height", "channels"))
        image = Image.open(request["file"].file)
        if self.draft:
            image.draft(None, (width * 3 // 2, height * 3 // 2))
        ImageOps.exif_transpose(image, in_place=True)
        mode = "RGB" if channels == 3 else "L"
        resized = (image if image.mode == mode else image.convert(mode)).resize((width, height))
        return np.asarray(resized).reshape(height, width, channels)

    def predict(self, pixels: np.ndarray) -> np.ndarray:
        batch = pixels if pixels.ndim == 4 else pixels[None]
        probabilities = self.session.run(["probabilities"], {"images": batch})[0]
        return probabilities if pixels.ndim == 4 else probabilities[0]

    def encode_response(self, scores: np.ndarray) -> dict[str, Any]:
        return {"label": self.card["labels"][scores.argmax()], "confidence": float(scores.max())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--draft", action="store_true", help="decode JPEGs at reduced size")
    options = parser.parse_args()
    server = litserve.LitServer(
        OnnxClassifierApi(options.model, options.batch_size, options.draft),
        accelerator="cpu",
        workers_per_device=len(os.sched_getaffinity(0)),
        fast_queue=True,
    )
    server.run(
        "127.0.0.1", options.port, num_api_servers=1, log_level="error", generate_client_file=False
    )


if __name__ == "__main__":
    main()
