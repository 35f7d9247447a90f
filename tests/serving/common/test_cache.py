import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from serving.common.cache import Cache


def test_values_persist_across_connections(tmp_path):
    writer = Cache(tmp_path, "values")
    for index in range(2500):
        writer.put(f"key{index}", b"%d" % index)

    reader = pickle.loads(pickle.dumps(writer))
    writer.close()

    assert [reader.get(key) for key in ("key0", "key2499", "other")] == [b"0", b"2499", None]


@pytest.mark.parametrize(
    "corrupt", [lambda raw: raw.replace(b"stored", b"stOred"), lambda raw: b"?" * len(raw)]
)
def test_corrupt_entry_counts_as_missing(tmp_path, corrupt):
    cache = Cache(tmp_path, "values")
    cache.put("key", b"a stored value")
    cache.close()
    (file,) = tmp_path.glob("*.sqlite")
    file.write_bytes(corrupt(file.read_bytes()))

    cache = Cache(tmp_path, "values")
    assert cache.get("key") is None
    cache.put("key", b"new")
    assert cache.get("key") == b"new"


def test_concurrent_connections_recreate_a_corrupt_file_once(tmp_path):
    def write_value(key):
        with closing(Cache(tmp_path, "values")) as cache:
            cache.put(key, b"value")

    for _ in range(20):
        (tmp_path / "values.v1.sqlite").write_bytes(b"?" * 20_000)
        with ThreadPoolExecutor(4) as executor:
            list(executor.map(write_value, "abcd"))

        with closing(Cache(tmp_path, "values")) as cache:
            assert list(map(cache.get, "abcd")) == [b"value"] * 4
