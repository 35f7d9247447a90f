from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.datasets.boxes import clip_box
from pipeline.datasets.readers.url_lists import read_url_list
from pipeline.params.preprocess import Preprocess
from pipeline.scaffold.data_import import inspect_data
from serving.errors import ImageError, UserError
from tests.support.dataset_formats import write_file

URL, HASH = "http://127.0.0.1/a.jpg", "a" * 64
LIST = Path("lists/list.txt")


@pytest.mark.parametrize(
    "text",
    [
        f"name\timage_id\tface_id\turl\tbbox\tsha256\nAl B\t1\t2\t{URL}\t1,2,3,4\t{HASH}\n",
        f"Al B\t1.0\t\t{URL}\t1,2,3,4\t{HASH.upper()}\r\n\r\n",
        f"label;url;box;sha256\nAl B;{URL};(1.0, 2.25, 2.99871, 4.0);{HASH}",
        f'Al B,1,2,{URL},"1,2,3,4",{HASH}',
        f"\ufeffActors\n\nSHA-256;Box;Link;Person\n{HASH};[1, 2, 3, 4];{URL}; Al\xa0B \n;;;\n",
    ],
)
def test_url_list_format_variants_give_same_entry(text):
    (entry,) = read_url_list(write_file(LIST, text))

    assert (entry.label, entry.url, entry.box, entry.sha256) == ("Al B", URL, (1, 2, 3, 4), HASH)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"Al\t1\t2\t{URL}\t1.002.003.004\t{HASH}", "line 1: expected a box"),
        (f"Al\t1\t2\t{URL}\t0.1,0.2,0.8,0.9\t{HASH}", "line 1: expected a box"),
        (f"Al\t1\t2\t{URL}\t3,2,1,4\t{HASH}", "line 1: expected a box"),
        (f"Al\t1\t2\t{URL}\t1,2,3,4\t{HASH[:20]}", "line 1: expected a SHA-256"),
        (f"label,url\nAl,{URL},w_300\n", "line 2: 3 cells"),
        (f"{URL}\n", "found no header with a 'url' and a 'label' column"),
    ],
)
def test_invalid_url_list_is_rejected_with_reason(text, message):
    with pytest.raises(UserError, match=message):
        read_url_list(write_file(LIST, text))


@pytest.mark.parametrize("data", [LIST, LIST.parent])
def test_init_rejects_url_list_with_data_get_hint(data):
    write_file(LIST, f"name\timage_id\turl\nAl\t1\t{URL}\n")

    with pytest.raises(UserError, match=r"facecli data get lists/list\.txt"):
        inspect_data(data, Preprocess())


@given(st.tuples(*[st.integers(-5, 15)] * 4), st.tuples(*[st.integers(1, 10)] * 2))
def test_clip_box_keeps_exactly_the_visible_pixels(box, size):
    def enumerate_pixels(left, top, right, bottom):
        return {(x, y) for x in range(left, right) for y in range(top, bottom)}

    if visible_pixels := enumerate_pixels(*box) & enumerate_pixels(0, 0, *size):
        assert enumerate_pixels(*clip_box(box, size)) == visible_pixels
    else:
        with pytest.raises(ImageError, match="lies outside"):
            clip_box(box, size)
