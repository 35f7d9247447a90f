import gzip
import os
import pickle
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image

from pipeline.datasets.preprocessing.previews import read_previews
from pipeline.datasets.readers.dispatch import read_samples
from pipeline.datasets.readers.idx import read_idx_array
from pipeline.datasets.readers.voc import find_exclusive_labels
from pipeline.datasets.subset import select_subset
from pipeline.params.preprocess import Preprocess
from serving.common.files import compute_file_sha256
from serving.errors import UserError
from serving.media.resizing import load_tensor
from tests.support.dataset_formats import (
    encode_idx,
    encode_python2_batch,
    write_cifar_directory,
    write_file,
    write_mnist_directory,
)
from tests.support.images import (
    generate_image,
    make_params,
    preprocess_dataset,
    save_image,
    write_color_dataset,
)

DATA = Path("data")
VOC_CLASSES = ["person", "dog", "cat", "car"]
LFW_CROP = [0.244, 0.244, 0.756, 0.756]
allow_shared_directory = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def read_usable_samples(root=DATA, **keys):
    config = Preprocess(**keys)
    return [s for s in select_subset(read_samples(root, config), config)[0] if not s.problem]


def test_mnist_has_published_counts_labels_and_mean(shared):
    samples = read_usable_samples(shared / "data/mnist")

    assert Counter(sample.split for sample in samples) == {"train": 60_000, "test": 10_000}
    assert "".join(sample.label for sample in samples[:10]) == "5041921314"
    assert np.mean([sample.source for sample in samples[:60_000]]) / 255 == pytest.approx(
        0.1307, abs=5e-5
    )


def test_mnist_shards_equal_prediction_tensors_and_keep_test_split():
    samples = read_usable_samples(write_mnist_directory(DATA))

    dataset = preprocess_dataset(make_params(preprocess={"size": 28, "grey": True}))

    assert [e.path for e in dataset.get_entries("test")] == [f"t10k-images#{n}" for n in range(12)]
    assert {e.path[:5] for e in dataset.get_entries("validation")} == {"train"}
    for sample, entry in zip(samples, dataset.entries, strict=True):
        expected = load_tensor(sample.source, (28, 28, 1), "stretch")
        assert (dataset.shards.read([entry.tensor])[0] == expected).all()


@allow_shared_directory
@given(arrays(np.uint8, array_shapes(min_dims=3, max_dims=3)), st.booleans())
def test_idx_array_round_trips(array, compressed):
    content = gzip.compress(encode_idx(array)) if compressed else encode_idx(array)

    assert np.array_equal(read_idx_array(write_file(Path("file.gz"), content), 3), array)


@pytest.mark.parametrize("version", ["10", "100", "10-binary", "100-binary"])
def test_cifar_versions_yield_expected_samples(version):
    expected = write_cifar_directory(DATA / "cifar", version)

    assert [(s.source.tobytes(), s.label, s.split) for s in read_usable_samples()] == expected


def test_cifar_directories_and_kaggle_file_names_are_read(shared):
    cifar, pets = (
        read_usable_samples(shared / "data/cifar10_sample"),
        read_usable_samples(shared / "data/cats_vs_dogs"),
    )

    assert Counter(sample.split for sample in cifar) == {"train": 3000, "test": 1000}
    assert len({sample.label for sample in cifar}) == 10
    assert Counter(sample.label for sample in pets) == {"cat": 400, "dog": 400}


def test_python2_fixture_is_a_valid_pickle():
    rows = np.arange(2 * 3072).astype(np.uint8).reshape(2, 3072)

    batch = pickle.loads(encode_python2_batch(rows, [1, 2]), encoding="latin1")

    assert (batch["data"].tolist(), batch["labels"]) == (rows.tolist(), [1, 2])


def test_pickle_reader_executes_no_code():
    class Mkdir:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    write_cifar_directory(DATA, "10")
    write_file(DATA / "data_batch_2", pickle.dumps({"data": Mkdir()}))

    with pytest.raises(UserError, match=r"data_batch_2: .* global \w+\.mkdir is not allowed"):
        read_usable_samples()
    assert not Path("ran").exists()


def truncate_content(content):
    return content[:-9]


@pytest.mark.parametrize(
    ("version", "name", "corrupt_content", "message"),
    [
        ("mnist", "train-images-idx3-ubyte.gz", truncate_content, "expected a valid IDX file"),
        ("mnist", "train-images-idx3-ubyte.gz", lambda _: b"<html>" * 9, "starts 00 00 08 03"),
        (
            "mnist",
            "t10k-labels-idx1-ubyte",
            truncate_content,
            "expected 12 bytes, and found only 3",
        ),
        ("mnist", "t10k-labels-idx1-ubyte", lambda c: c + b"\0", "and found more"),
        ("mnist", "t10k-labels-idx1-ubyte", lambda c: c[:7] + b"\1\0", "1 labels: expected 12"),
        ("mnist", "t10k-labels-idx1-ubyte", lambda c: c[:4] + b"\xff" * 4, "declares 4294967295"),
        ("10", "data_batch_3", truncate_content, "expected a valid CIFAR pickle"),
        ("10", "data_batch_3", lambda _: pickle.dumps([1]), "expected `labels`, and `data`"),
        ("10", "batches.meta", lambda _: pickle.dumps({}), "expected a list of CIFAR's class"),
        ("10-binary", "test_batch.bin", truncate_content, "expected a multiple of 3073"),
        ("10-binary", "test_batch.bin", lambda c: b"\x09" + c[1:], "expected labels from 0 to 2"),
        ("100-binary", "train.bin", lambda _: b"", "expected a multiple of 3074"),
    ],
)
def test_corrupt_file_error_names_path_and_expected_format(version, name, corrupt_content, message):
    write_mnist_directory(DATA) if version == "mnist" else write_cifar_directory(DATA, version)
    write_file(DATA / name, corrupt_content((DATA / name).read_bytes()))

    with pytest.raises(UserError) as caught:
        read_usable_samples()

    assert str(caught.value).startswith(f"{DATA / name}: ")
    assert message in str(caught.value)


def test_missing_file_and_second_dataset_are_reported():
    write_cifar_directory(DATA / "a", "10")
    (DATA / "a/data_batch_4").unlink()
    with pytest.raises(UserError, match="data_batch_4: missing"):
        read_usable_samples()
    write_cifar_directory(DATA / "b", "100")
    with pytest.raises(UserError, match="each contain a dataset"):
        read_usable_samples()
    write_mnist_directory(DATA)
    with pytest.raises(UserError, match=r"set preprocess\.layout to idx or cifar"):
        read_usable_samples()
    assert len(read_usable_samples(layout="idx")) == 24
    with pytest.raises(UserError, match="layout is voc, but found no lists"):
        read_usable_samples(layout="voc")


@pytest.mark.parametrize(
    ("min_per_class", "person_count", "image_count"), [(30, 34, 2370), (14, 106, 3735)]
)
def test_min_per_class_gives_published_lfw_counts(shared, min_per_class, person_count, image_count):
    DATA.mkdir()
    for person in (shared / "data/lfw").iterdir():
        (DATA / person.name).symlink_to(person)
    write_color_dataset(DATA, red=13)

    samples = read_usable_samples(min_per_class=min_per_class)

    assert (len({sample.label for sample in samples}), len(samples)) == (person_count, image_count)


def test_lfw_crop_selects_rows_and_columns_61_to_188():
    for name in ("a/1", "a/2", "b/1"):
        save_image(generate_image(name, size=(250, 250)), DATA / f"{name}.png")

    dataset = preprocess_dataset(make_params(preprocess={"size": 128, "crop": LFW_CROP}))

    full_image = np.asarray(Image.open(DATA / "a/1.png"))
    assert (dataset.shards.read([dataset.entries[0].tensor])[0] == full_image[61:189, 61:189]).all()
    assert list(dataset.summary.crop) == LFW_CROP
    previews = read_previews(dataset)
    assert {preview.entry.label for preview in previews[:2]} == {"a", "b"}
    assert {(o.image.size, o.box) for o in previews} == {((250, 250), (61, 61, 189, 189))}


def test_casia_follows_names_file_order_and_stops_at_quota():
    for directory in ("0000045", "0000099", "0000100"):
        for number in range(3):
            image = generate_image((directory, number)).convert("L" if number == 0 else "RGB")
            save_image(image, DATA / "CASIA-WebFace" / directory / f"{number}.jpg")
    save_image(generate_image(0).convert("L").convert("RGB"), DATA / "CASIA-WebFace/0000099/3.jpg")
    write_file(DATA / "CASIA-WebFace/0000099/00.jpg", b"corrupt")
    write_file(DATA / "names.txt", "0000099 Bo_B\r\n0000045 Al_A\r\n0000100 Al_A\r\n")

    samples = read_usable_samples(colour_only=True, quota=3)

    assert [(sample.path[-9:], sample.label) for sample in samples] == [
        ("099/1.jpg", "Bo_B"),
        ("099/2.jpg", "Bo_B"),
        ("045/1.jpg", "Al_A (0000045)"),
    ]


@pytest.mark.parametrize(
    ("part", "counts"), [("test", [1619, 298, 278, 465]), ("trainval", [1623, 287, 295, 460])]
)
def test_voc_lists_give_published_counts(shared, part, counts):
    lists = shutil.copytree(shared / "data/VOC2007/ImageSets", DATA / "ImageSets") / "Main"
    for line in (lists / f"cat_{part}.txt").read_text().splitlines():
        write_file(DATA / "JPEGImages" / f"{line.split()[0]}.jpg", b"")

    sizes = Counter(sample.label for sample in read_usable_samples(classes=VOC_CLASSES))
    capped = read_usable_samples(classes=VOC_CLASSES, max_per_class=500)

    assert [sizes[label] for label in VOC_CLASSES] == counts
    assert len(capped) == 500 + sum(counts[1:])
    assert {sample.split for sample in capped} == {None}


@allow_shared_directory
@given(st.lists(st.lists(st.sampled_from([-1, -1, 0, 1]), min_size=3, max_size=3), min_size=1))
def test_voc_keeps_images_with_exactly_one_definite_class(rows):
    lists = {
        label: write_file(
            Path(label), "".join(f"{n:06} {row[i]:2}\n" for n, row in enumerate(rows))
        )
        for i, label in enumerate("abc")
    }

    assert find_exclusive_labels(lists) == {
        f"{n:06}": "abc"[row.index(1)] for n, row in enumerate(rows) if sorted(row) == [-1, -1, 1]
    }


def test_voc_keeps_predefined_splits_and_reports_corrupt_list():
    lists = DATA / "VOCdevkit/VOC2007/ImageSets/Main"
    for part, (first, second) in {"trainval": "12", "test": "34"}.items():
        write_file(lists / f"cat_{part}.txt", f"{first}  1\n{second} -1\n")
        write_file(lists / f"dog_{part}.txt", f"\ufeff{first} -1\r\n\r\n{second}\t1")
    for image in "1234":
        write_file(lists.parents[1] / f"JPEGImages/{image}.jpg", b"")

    assert sorted((s.path[-5], s.label, s.split) for s in read_usable_samples()) == [
        ("1", "cat", "train"),
        ("2", "dog", "train"),
        ("3", "cat", "test"),
        ("4", "dog", "test"),
    ]
    write_file(lists / "dog_test.txt", "3 -1\n")
    with pytest.raises(UserError, match=r"dog_test\.txt: has no line for 4: expected the same 2"):
        read_usable_samples()
    write_file(lists / "dog_test.txt", "3 -1\n4 -")
    with pytest.raises(UserError, match=r"dog_test\.txt, line 2: expected an image id and 1, 0"):
        read_usable_samples()


def test_facescrub_images_are_matched_by_hash(shared):
    samples = read_usable_samples(shared / "data/facescrub")

    assert len({sample.path for sample in samples}) == 325
    assert all(sample.label == sample.source.parent.name.replace("_", " ") for sample in samples)


def test_listed_box_is_cropped_and_modified_image_is_skipped():
    rows = ["name\timage_id\tface_id\turl\tbbox\tsha256"]
    boxes = {"a": "4,10,20,26", "b": "32,24,99,99", "c": "60,0,70,9", "d": "0,0,9,9"}
    for name, box in boxes.items():
        sha256 = compute_file_sha256(save_image(generate_image(name), DATA / f"{name}.png"))
        rows.append(f"{name}\t1\t1\thttp://127.0.0.1/{name}\t{box}\t{sha256}")
    write_file(DATA / "facescrub_actors.txt", "\n".join(rows))
    save_image(generate_image("changed"), DATA / "d.png")

    dataset = preprocess_dataset()

    a, b, c, d = dataset.entries
    tensors = dataset.shards.read([a.tensor, b.tensor])
    assert (tensors[0] == np.asarray(generate_image("a"))[10:26, 4:20]).all()
    assert (tensors[1] == np.asarray(generate_image("b"))[24:, 32:]).all()
    assert "lies outside the 48x40 image" in c.skipped
    assert "its SHA-256 is in no list" in d.skipped
    assert "1 listed images are missing from the data." in dataset.summary.notes
    assert {preview.box for preview in read_previews(dataset)} == {a.box, (32, 24, 48, 40)}


@pytest.mark.parametrize("header", ["name;url;box;sha256", "name;path;box;notes"])
def test_box_in_url_list_or_label_table_selects_face(shared, header):
    people = ["Colin_Powell", "Tony_Blair"]
    group_image = Image.new("RGB", (500, 250))
    for index, name in enumerate(people):
        group_image.paste(Image.open(shared / f"data/lfw/{name}/{name}_0002.jpg"), (250 * index, 0))
    sha256 = compute_file_sha256(save_image(group_image, DATA / "group_image.png"))
    boxes = ["70,70,180,180", "320,70,430,180"]
    rows = (
        f"{name};group_image.png;{box};{sha256}\n" for name, box in zip(people, boxes, strict=True)
    )
    write_file(DATA / "list.csv", f"{header}\n" + "".join(rows))
    faces = {
        "enabled": True,
        "detector": str(shared / "models/face_detection_yunet_2023mar.onnx"),
        "embedder": str(shared / "models/test_face_embedder.onnx"),
    }

    dataset = preprocess_dataset(make_params(preprocess={"size": 112}, faces=faces))

    assert [(e.label, e.box[0] // 250) for e in dataset.entries] == [(people[0], 0), (people[1], 1)]
    assert not any("two labels" in note for note in dataset.summary.notes)


def test_label_table_box_is_ignored_for_objects_and_validated_for_faces():
    write_color_dataset(DATA, red=1, blue=1)
    write_file(DATA / "labels.csv", "path,label,box\nred/0.png,a,0 0 9 9\nblue/0.png,b,9 9 5 5\n")

    assert [entry.box for entry in preprocess_dataset().entries] == [None, None]
    with pytest.raises(UserError, match=r"blue/0\.png: expected a box .* not '9 9 5 5'"):
        preprocess_dataset(make_params(preprocess={"size": 112}, faces={"enabled": True}))
