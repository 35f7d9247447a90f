import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pyarrow.parquet
import pytest

from serving.predictor import Predictor
from tests.support.environment import REPOSITORY
from tests.support.images import generate_image, save_image
from tests.support.people import write_image

VERSION_1_MODEL = REPOSITORY / "tests/stored/v1/model.onnx"


def test_npy_parquet_and_api_match_the_graph_tensor(facecli):
    card = Predictor(VERSION_1_MODEL).card
    images = [generate_image(index, size=(card.width, card.height)) for index in range(3)]
    paths = [str(save_image(image, Path(f"images/{i}.png"))) for i, image in enumerate(images)]
    Path("images/corrupt.png").write_text("not an image")
    model = onnx.load(VERSION_1_MODEL)
    model.graph.output.append(onnx.ValueInfoProto(name="embedding"))
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    (expected,) = session.run(["embedding"], {"images": np.stack(images)})

    for name in ("out.npy", "out.parquet"):
        facecli("embed", "images", "--model", VERSION_1_MODEL, "--output", name, expect=1)
    *embeddings, failed = Predictor.load(VERSION_1_MODEL).embed("images")

    table = pyarrow.parquet.read_table("out.parquet").to_pydict()
    for actual in (np.load("out.npy"), table["embedding"], [e.vector for e in embeddings]):
        np.testing.assert_allclose(actual, expected, atol=1e-5)
    index = [json.loads(line)["path"] for line in Path("out.npy.jsonl").read_text().splitlines()]
    assert index == table["path"] == [embedding.path for embedding in embeddings] == paths
    assert (failed.path, failed.vector) == ("images/corrupt.png", None)


def test_face_model_gives_one_row_per_face(facecli, face_model, people):
    write_image(Path("images/pair.jpg"), people.compose_row((0, 5), (1, 5)))
    save_image(generate_image(0), Path("images/faceless.png"))

    facecli("embed", "images", "--model", face_model, "--output", "faces.parquet")

    table = pyarrow.parquet.read_table("faces.parquet").to_pydict()
    assert [box[0] // 150 for box in table["box"]] == [0, 1]
    np.testing.assert_allclose(np.linalg.norm(table["embedding"], axis=1), 1, atol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["embed", "--output=out.csv"], "expected .parquet or .npy"),
        (["embed", "--output=out.npy"], "nothing was written"),
        (["drift"], "export it again"),
    ],
)
def test_unusable_request_exits_2_and_writes_nothing(facecli, arguments, message):
    Path("corrupt.png").write_text("not an image")

    assert (
        message in facecli(*arguments, "corrupt.png", "--model", VERSION_1_MODEL, expect=2).stderr
    )
    assert list(Path().iterdir()) == [Path("corrupt.png")]
