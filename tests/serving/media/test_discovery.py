import os

from serving.media.discovery import ImageScanner
from tests.support.color_model import encode_solid_image


def scan_directory(directory):
    scanner = ImageScanner()
    errors = {f.path.relative_to(directory).as_posix(): f.error for f in scanner.find([directory])}
    return errors, scanner.skipped_suffixes


def test_scanner_finds_images_and_skips_ignored_names(tmp_path):
    images = ["a.JPG", "b.Jpeg", "deep/er/c.png", "no_suffix"]
    ignored_names = [".DS_Store", "._a.jpg", "Thumbs.db", "__MACOSX/a.jpg", "@eaDir/a.jpg"]
    ignored_names += ["#recycle/a.jpg", "@Recycle/cat/a.jpg", "#snapshot/a.jpg"]
    for name in [*images, *ignored_names, ".ipynb_checkpoints/a.jpg", "clip.MOV", "a.CR2", "a.xmp"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(encode_solid_image("red"))

    errors, skipped_suffixes = scan_directory(tmp_path)

    assert list(errors.items()) == [(name, None) for name in images]
    assert skipped_suffixes == {".mov": 1, ".cr2": 1, ".xmp": 1}


def test_scanner_reports_cyclic_and_broken_links(tmp_path):
    (tmp_path / "loop").symlink_to(tmp_path)
    (tmp_path / "gone").symlink_to(tmp_path / "nowhere")
    (tmp_path / "self").symlink_to(tmp_path / "self")
    os.mkfifo(tmp_path / "pipe")

    errors, _ = scan_directory(tmp_path)

    assert errors == {
        "gone": "broken symbolic link",
        "loop": "symbolic link to an ancestor directory",
        "self": "broken symbolic link",
    }


def test_scanner_reports_unreadable_directory(tmp_path, monkeypatch):
    (tmp_path / "private").mkdir()
    original_scandir = os.scandir

    def scandir(directory):  # File modes do not restrict root, which runs CI.
        if directory.name == "private":
            raise PermissionError(13, "Permission denied")
        return original_scandir(directory)

    monkeypatch.setattr(os, "scandir", scandir)

    assert scan_directory(tmp_path)[0] == {
        "private": "cannot read the directory: Permission denied"
    }
