"""Small files in the public dataset formats, generated from their specifications."""

import gzip
import io
import pickle
import struct
import tarfile
import zipfile

import numpy as np

CLASS_NAMES = ["airplane", "bird", "cat"]


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def generate_noise(seed, *shape):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def encode_idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


def write_mnist_directory(directory, count=12):
    for seed, part in enumerate(("train", "t10k")):
        images, labels = generate_noise(seed, count, 28, 28), np.arange(count, dtype=np.uint8) % 2
        write_file(
            directory / f"{part}-images-idx3-ubyte.gz", gzip.compress(encode_idx(images), mtime=0)
        )
        write_file(directory / f"{part}-labels-idx1-ubyte", encode_idx(labels))
    return directory


def encode_python2_batch(rows, labels):
    """Encode as cPickle did: protocol 2, with byte strings and numpy's former module path."""

    def encode_string(value):
        return b"T" + struct.pack("<i", len(value)) + value

    array = (
        b"cnumpy.core.multiarray\n_reconstruct\nq\x03cnumpy\nndarray\nq\x04K\x00\x85U\x01b\x87R"
        + (b"(K\x01M" + struct.pack("<H", len(rows)) + b"M\x00\x0c\x86")
        + b"cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xff"
        + (b"K\x00tb\x89" + encode_string(rows.tobytes()) + b"tb")
    )
    label_list = b"](" + b"".join(b"K" + bytes([label]) for label in labels) + b"e"
    return b"\x80\x02}q\x01(U\x04dataq\x02" + array + encode_string(b"labels") + label_list + b"u."


def write_cifar_directory(directory, version, count=6):
    """Return the (pixels, label, split) of each image, in order."""
    is_binary, is_cifar100 = "binary" in version, "100" in version
    parts = ["train", "test"] if is_cifar100 else [f"data_batch_{n}" for n in range(1, 6)]
    expected = []
    for seed, part in enumerate(parts if is_cifar100 else [*parts, "test_batch"]):
        images, labels = (
            generate_noise(seed, count, 32, 32, 3),
            [(n + seed) % 3 for n in range(count)],
        )
        rows = np.stack([np.concatenate([i[..., c].ravel() for c in range(3)]) for i in images])
        if is_binary:
            coarse = b"\x01" if is_cifar100 else b""
            pairs = zip(labels, rows, strict=True)
            write_file(
                directory / f"{part}.bin", b"".join(coarse + bytes([n, *row]) for n, row in pairs)
            )
        elif is_cifar100:
            batch = {"data": rows, "fine_labels": labels, "coarse_labels": [1] * count}
            write_file(directory / part, pickle.dumps(batch, protocol=2 + 2 * seed))
        else:
            write_file(directory / part, encode_python2_batch(rows, labels))
        split = "test" if "test" in part else "train"
        expected += [
            (i.tobytes(), CLASS_NAMES[n], split) for i, n in zip(images, labels, strict=True)
        ]
    if is_binary:
        names_file = "fine_label_names.txt" if is_cifar100 else "batches.meta.txt"
        write_file(directory / names_file, "\n".join(CLASS_NAMES) + "\n\n")
    elif is_cifar100:
        write_file(
            directory / "meta",
            pickle.dumps({"fine_label_names": CLASS_NAMES, "coarse_label_names": []}),
        )
    else:
        write_file(
            directory / "batches.meta",
            pickle.dumps({b"label_names": [n.encode() for n in CLASS_NAMES]}),
        )
    return expected


def encode_zip(files):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, body in files.items():
            archive.writestr(zipfile.ZipInfo(name), body, zipfile.ZIP_DEFLATED)
    return content.getvalue()


def encode_tar(files):
    """Encode a tar file. A `str` body becomes a symbolic link to that target."""
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as archive:
        for name, body in files.items():
            info = tarfile.TarInfo(name)
            if isinstance(body, str):
                info.type, info.linkname, body = tarfile.SYMTYPE, body, b""
            info.size = len(body)
            archive.addfile(info, io.BytesIO(body))
    return content.getvalue()
