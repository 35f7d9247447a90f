import hashlib
from collections import Counter, defaultdict

from hypothesis import given
from hypothesis import strategies as st

from pipeline.artifacts.dataset import ManifestEntry
from pipeline.datasets.preprocessing.splits import assign_splits
from pipeline.params.preprocess import Preprocess

# An image is its label and the index of its duplicate group within that class.
images = st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 30)), min_size=1, max_size=90)


def assign_entries(images, previous_assignments=None):
    entries = [
        ManifestEntry(
            str(n),
            label,
            hashlib.sha256(bytes([n])).hexdigest(),
            group=f"{label}{group_index}",
            tensor="t",
        )
        for n, (label, group_index) in enumerate(images)
    ]
    assign_splits(entries, Preprocess(), previous_assignments or {})
    return entries


@given(images)
def test_duplicates_share_split_and_every_class_has_training_image(images):
    entries = assign_entries(images)

    splits = defaultdict(set)
    for entry in entries:
        splits[entry.group].add(entry.split)
    assert all(
        len(group_splits) == 1 and None not in group_splits for group_splits in splits.values()
    )
    assert {e.label for e in entries if e.split == "train"} == {label for label, _ in images}


@given(images, images)
def test_existing_images_keep_split_and_classes_stay_stratified(old, new):
    before = assign_entries(old)

    after = assign_entries(old + new, {entry.sha256[:16]: entry.split for entry in before})

    assert [entry.split for entry in after[: len(old)]] == [entry.split for entry in before]
    for label in "abc":
        counts = Counter({e.group: e.split for e in after if e.label == label}.values())
        for split in ("validation", "test"):
            assert abs(counts[split] - 0.15 * counts.total()) <= 1


def test_small_classes_fill_train_then_validation_then_test():
    def get_split_sizes(count):
        splits = Counter(entry.split for entry in assign_entries([("a", n) for n in range(count)]))
        return splits["train"], splits["validation"], splits["test"]

    assert [get_split_sizes(n) for n in (1, 2, 3, 4, 20)] == [
        (1, 0, 0),
        (2, 0, 0),
        (2, 1, 0),
        (2, 1, 1),
        (14, 3, 3),
    ]


def test_group_photos_are_held_out_unless_one_face_has_two_labels():
    def create_entries(name, tensors):
        return [
            ManifestEntry(name, label, name, group=name, tensor=f"{name}{tensor}")
            for label, tensor in zip("ab", tensors, strict=True)
        ]

    photos = [create_entries(f"photo{index}", "12") for index in range(20)]
    conflicts = [create_entries(f"conflict{index}", "11") for index in range(20)]

    for groups, expected in (
        (photos, {"train": 14, "validation": 3, "test": 3}),
        (conflicts, {"train": 20}),
    ):
        assign_splits([entry for group in groups for entry in group], Preprocess(), {})
        assert all(first.split == second.split for first, second in groups)
        assert Counter(first.split for first, _ in groups) == expected
