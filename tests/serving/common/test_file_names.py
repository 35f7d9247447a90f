from hypothesis import given
from hypothesis import strategies as st

from serving.common.file_names import to_directory_name


@given(st.lists(st.text("a.%_/\\ :\n2Eé", max_size=4), unique=True))
def test_directory_names_are_distinct_safe_and_not_hidden(labels):
    names = [to_directory_name(label) for label in labels]

    assert len(set(names)) == len(labels)
    assert not any(
        name[0] in "._ " or name[-1] in ". " or set(name) & set("/\\:") for name in names
    )


def test_ordinary_labels_are_not_escaped():
    for label in ("Zoë O'Neil, Jr", "김연아", "007", "George_W_Bush"):
        assert to_directory_name(label) == label
