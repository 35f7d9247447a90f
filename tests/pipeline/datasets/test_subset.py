from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.datasets.samples import Sample
from pipeline.datasets.subset import select_subset
from pipeline.params.preprocess import Preprocess
from serving.common.yaml_files import parse_yaml
from serving.errors import UserError

images = st.lists(
    st.tuples(st.sampled_from("abc"), st.sampled_from(["train", "test"])), min_size=1, max_size=60
)


def select_samples(images, directory="", **keys):
    samples = [Sample(f"{directory}{n}.jpg", b"", *image) for n, image in enumerate(images)]
    return select_subset(samples, Preprocess(**keys))[0]


@given(images, images, st.integers(1, 9))
def test_max_per_class_applies_per_split_and_is_stable_under_additions(old, new, cap):
    before = select_samples(old, max_per_class=cap)
    after = select_samples(old + new, "moved/", max_per_class=cap)

    sizes = Counter((sample.label, sample.split) for sample in before)
    assert sizes == {key: min(size, cap) for key, size in Counter(old).items()}
    names = {f"{n}.jpg" for n in range(len(old))} & {s.path.removeprefix("moved/") for s in after}
    assert names <= {sample.path for sample in before}


def test_seed_changes_subsample():
    class_images = [("a", None)] * 40

    assert select_samples(class_images, max_per_class=5) != select_samples(
        class_images, max_per_class=5, seed=1
    )


def test_class_names_match_ignoring_case_underscores_and_zeros():
    people = [("Ada_Lovelace", None), ("007", None), ("Bo", None)]

    assert [s.label for s in select_samples(people, classes=["ada lovelace", "007"])] == [
        "Ada_Lovelace",
        "007",
    ]
    assert [s.label for s in select_samples(people, exclude=["bo"])] == ["Ada_Lovelace", "007"]
    assert [s.label for s in select_samples(people, **parse_yaml("exclude: [007, Bo]", ""))] == [
        "Ada_Lovelace"
    ]
    with pytest.raises(UserError, match="no class 'Ada_Lovelac': did you mean Ada_Lovelace"):
        select_samples(people, classes=["Ada_Lovelac", "Bo"])


def test_filter_that_excludes_all_images_is_reported():
    with pytest.raises(UserError, match="min_per_class=2 excludes all 2 images"):
        select_samples([("a", None), ("b", None)], min_per_class=2)
