"""The faces recipe on LFW images, with SFace."""

import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

from pipeline.params.loading import validate_params
from pipeline.params.writing import render_params
from pipeline.scaffold.recipes import load_recipe
from pipeline.stages import run_stage
from serving.predictor import Predictor
from tests.support.images import generate_image, preprocess_dataset, save_image
from tests.support.people import blur_image, compose_image
from tests.support.training import MODEL, export_model


class LfwDatasetBuilder:
    """Addresses people by index, so that no person's name appears in the source."""

    def __init__(self, shared):
        self._people = sorted((shared / "data/lfw").iterdir())
        counts = [len(list(person.iterdir())) for person in self._people]
        self.largest_class = counts.index(max(counts))

    def load_image(self, person, index):
        """Return the center of the image, which contains only that person."""
        with Image.open(sorted(self._people[person].iterdir())[index]) as image:
            return image.crop((50, 35, 200, 215))

    def write_images(self, directory, person, indices):
        for index in indices:
            save_image(
                self.load_image(person, index), Path(directory, f"p{person}", f"{index}.png")
            )

    def compose_with_bystander(self, person, index, bystander):
        """Return `person` on the left, and `bystander` at twice the size on the right."""
        canvas = Image.new("RGB", (450, 360))
        canvas.paste(self.load_image(person, index), (0, 90))
        canvas.paste(self.load_image(bystander, index).resize((300, 360)), (150, 0))
        return canvas


@pytest.fixture
def lfw(shared):
    return LfwDatasetBuilder(shared)


@pytest.fixture
def recipe(shared):
    detector = f"faces.detector={shared}/models/face_detection_yunet_2023mar.onnx"
    embedder = f"faces.embedder={shared}/models/face_recognition_sface_2021dec.onnx"
    return load_recipe("faces", [detector, embedder])


def test_label_selects_face_for_training_but_not_for_evaluation(lfw, recipe):
    lfw.write_images("data/train", 0, range(4))
    lfw.write_images("data/train", 1, range(4))
    composites = {
        "train/p0/with_another.png": lfw.compose_with_bystander(0, 5, bystander=10),
        "train/p0/absent.png": lfw.compose_with_bystander(11, 0, bystander=12),
        "train/p2/one.png": lfw.compose_with_bystander(2, 0, bystander=13),
        "train/p2/two.png": lfw.compose_with_bystander(2, 1, bystander=14),
        "train/p3/only.png": lfw.compose_with_bystander(3, 0, bystander=15),
        "train/p0/landscape.png": generate_image(1, size=(300, 200)),
        "test/p0/with_another.png": lfw.compose_with_bystander(0, 6, bystander=16),
        "test/p0/landscape.png": generate_image(2, size=(300, 200)),
    }
    for path, image in composites.items():
        save_image(image, Path("data", path))
    recipe["preprocess"]["validation"] = 0

    entries = {e.path: e for e in preprocess_dataset(validate_params(recipe, "faces")).entries}

    for path in ("train/p0/with_another.png", "train/p2/one.png", "train/p2/two.png"):
        assert entries[path].box[2] < 150, path
    for path in ("train/p0/absent.png", "train/p3/only.png"):
        assert "not clear which of its 2 faces" in entries[path].skipped
    assert "no face" in entries["train/p0/landscape.png"].skipped
    held_out = entries["test/p0/with_another.png"]
    assert held_out.box[0] > 150
    assert held_out.labelled_tensor not in (None, held_out.tensor)
    no_face = entries["test/p0/landscape.png"]
    assert (no_face.split, no_face.skipped, no_face.tensor) == ("test", None, None)


def test_blurred_face_is_skipped_and_central_face_of_crop_is_used(lfw, recipe):
    lfw.write_images("data", 0, [0])
    save_image(blur_image(lfw.load_image(0, 1)), Path("data/p0/blurred.png"))
    placements = [((0, 0), blur_image(lfw.load_image(0, 2)).resize((300, 360)))]
    placements.append(((300, 90), lfw.load_image(10, 0)))
    save_image(compose_image((450, 360), placements), Path("data/p0/bystander.png"))
    placements = [((80, 50), lfw.load_image(1, 0).resize((200, 240)))]
    placements.append(((10, 130), lfw.load_image(11, 0).resize((70, 84))))
    save_image(
        compose_image((360, 360), placements).crop((20, 15, 340, 335)), Path("data/p1/crop.png")
    )
    recipe["preprocess"] |= {"validation": 0, "test": 0}

    entries = {e.path: e for e in preprocess_dataset(validate_params(recipe, "faces")).entries}

    assert entries["p0/0.png"].skipped is None
    for path in ("p0/blurred.png", "p0/bystander.png"):
        assert "face quality" in entries[path].skipped
    assert entries["p1/crop.png"].box[0] > 70


def test_adding_and_removing_class_directories_updates_model_from_cached_features(
    lfw, recipe, shared, capsys
):
    def run_pipeline():
        capsys.readouterr()
        run_stage("preprocess")
        run_stage("train", "embedder")
        run_stage("export", "embedder")
        run_stage("select")
        return capsys.readouterr().err

    def predict_label(person):
        return (
            Predictor.load()
            .predict_image(save_image(lfw.load_image(person, 9), Path("new.png")))[0]
            .label
        )

    for person in range(3):
        lfw.write_images("data", person, range(6))
    Path("params.yaml").write_text(render_params(validate_params(recipe, "faces")))
    Path("data.dvc").write_text("outs: [{path: data}]")
    run_pipeline()

    metrics = json.loads(Path("metrics.json").read_text())
    assert (metrics["test"]["accuracy"], metrics["test"]["images"]) == (1, 3)
    assert metrics["refitted"] == {"after_scoring": True, "images": 18}
    assert [predict_label(person) for person in range(4)] == ["p0", "p1", "p2", None]
    impostors = sorted((shared / "data/lfw_strangers").iterdir())[:50]
    assert sum(prediction.status == "ok" for prediction in Predictor.load().predict(impostors)) <= 1

    lfw.write_images("data", 3, [0])
    shutil.rmtree("data/p1")
    messages = run_pipeline()

    assert "Features for training: 1 computed" in messages
    assert "Features for export: 0 computed" in messages
    assert [predict_label(person) for person in range(4)] == ["p0", None, "p2", "p3"]


def test_class_with_5_images_is_recognized_next_to_class_with_200(lfw, recipe):
    lfw.write_images("data", lfw.largest_class, range(200))
    lfw.write_images("data", 0, range(5))
    params = validate_params(recipe | {"models": {"net": recipe["models"]["embedder"]}}, "faces")

    export_model(params, preprocess_dataset(params))

    shutil.copy("build/dataset/detector.onnx", MODEL.parent)
    lfw.write_images("new", 0, range(5, 14))
    # One of these also shows a bystander, who is predicted as unknown.
    assert [
        prediction.label for prediction in Predictor(MODEL).predict(["new"]) if prediction.label
    ] == ["p0"] * 9


def test_network_trained_from_scratch_on_aligned_crops_predicts_training_faces(lfw, recipe):
    for person in range(2):
        lfw.write_images("data", person, range(8))
    recipe["models"] = {
        "net": {"size": 16, "layers": [{"dense": 16}], "epochs": 40, "keep": "last"}
    }
    params = validate_params(recipe, "faces")
    dataset = preprocess_dataset(params)

    export_model(params, dataset)

    shutil.copy("build/dataset/detector.onnx", MODEL.parent)
    train = dataset.get_entries("train")
    predictions = Predictor(MODEL, unknown=False).predict(f"data/{entry.path}" for entry in train)
    assert [(prediction.label, prediction.box) for prediction in predictions] == [
        (e.label, e.box) for e in train
    ]
