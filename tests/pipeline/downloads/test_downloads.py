"""Every URL here is on the loopback server that this file starts."""

import hashlib
import io
import json
import signal
import subprocess
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from filelock import FileLock

from pipeline.downloads.public_datasets import (
    PublicDataset,
    PublishedFile,
    download_dataset,
    load_catalog,
)
from pipeline.downloads.transfer import RetryPolicy
from pipeline.downloads.url_lists import FAILURE_REPORT_FILE, download_url_lists
from pipeline.scaffold.recipes import list_recipe_files
from serving.errors import ImageError, UserError
from serving.media.decoding import decode_image
from tests.support.dataset_formats import generate_noise, write_file
from tests.support.environment import build_environment, run_command
from tests.support.images import generate_image, preprocess_dataset

OUTPUT_DIRECTORY = Path("out")
PAYLOAD = generate_noise(0, 200_000).tobytes()
NO_DELAY = RetryPolicy(delays_seconds=(0, 0))


def encode_png(seed):
    content = io.BytesIO()
    generate_image(seed).save(content, "PNG")
    return content.getvalue()


def compute_sha256(content):
    return hashlib.sha256(content).hexdigest()


class FaultInjectingHandler(BaseHTTPRequestHandler):
    """Serve the file NAME at /MODE/NAME, where MODE selects a simulated server behavior."""

    def do_GET(self):
        _, mode, name = self.path.split("/", 2)
        start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if mode != "norange" else 0
        self.server.requests.append((name, start))
        with suppress(ConnectionError):
            self.send_file(mode, name, start)

    def send_file(self, mode, name, start):
        body = self.server.files.get(name)
        if mode == "unresponsive":
            self.server.released.wait()
        elif body is None:
            self.send_headers(404, 0)
        elif mode == "busy" and self.server.requests.count((name, 0)) == 1:
            self.send_headers(503, 0)
        elif mode in ("redirect", "loop"):
            self.send_headers(302, None, Location=f"/{'ok' if mode == 'redirect' else mode}/{name}")
        elif mode in ("endless", "slow"):
            self.send_headers(200, None)
            while not self.server.released.wait(0.01):
                self.wfile.write(PAYLOAD if mode == "endless" else b"x")
        elif start >= len(body):
            self.send_headers(416, 0)
        else:
            if mode == "concurrent":
                self.server.barrier.wait(30)
            self.send_headers(206 if start else 200, len(body) - start)
            is_stalled = mode == "stalled" and not self.server.released.is_set()
            self.wfile.write(
                body[start:][: 30_000 if mode == "truncated" else 999 if is_stalled else None]
            )
            if is_stalled:
                self.server.released.wait()

    def send_headers(self, status, length, **headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": length}.items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass


class LoopbackServer(ThreadingHTTPServer):
    request_queue_size = 64


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with LoopbackServer(("127.0.0.1", 0), FaultInjectingHandler) as server:
        server.files, server.requests, server.released = {"big": PAYLOAD}, [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.released.set()
        server.shutdown()


def download_archive(server, mode="ok", content=PAYLOAD, policy=NO_DELAY):
    files = {
        "big.tar": PublishedFile(url=f"{server.url}/{mode}/big", sha256=compute_sha256(content))
    }
    dataset = PublicDataset(description="", credit="", recipe="", files=files)
    download_dataset("big", dataset, OUTPUT_DIRECTORY, policy)


def list_visible_files(directory):
    return sorted(path for path in directory.rglob("[!.]*") if path.is_file())


@pytest.mark.parametrize("mode", ["ok", "redirect", "busy"])
def test_download_dataset_skips_verified_file(server, mode):
    download_archive(server, mode)
    server.requests.clear()
    download_archive(server, mode)

    assert (OUTPUT_DIRECTORY / "big.tar").read_bytes() == PAYLOAD
    assert server.requests == []


def test_download_resumes_after_each_dropped_connection(server):
    download_archive(server, "truncated")

    assert (OUTPUT_DIRECTORY / "big.tar").read_bytes() == PAYLOAD
    assert [start for _, start in server.requests] == list(range(0, len(PAYLOAD), 30_000))


@pytest.mark.parametrize(
    ("partial_content", "mode", "starts"),
    [
        (PAYLOAD[:500], "ok", [500]),
        (PAYLOAD, "ok", [len(PAYLOAD)]),
        (PAYLOAD[:500], "norange", [0]),
        (b"another file", "ok", [12, 0]),
    ],
    ids=["part", "all", "no ranges", "stale"],
)
def test_download_reuses_partial_file_only_if_checksum_matches(
    server, partial_content, mode, starts
):
    write_file(OUTPUT_DIRECTORY / ".big.tar.partial", partial_content)

    download_archive(server, mode)

    assert (OUTPUT_DIRECTORY / "big.tar").read_bytes() == PAYLOAD
    assert [start for _, start in server.requests] == starts


def test_checksum_mismatch_discards_download_and_keeps_existing_file(server):
    with pytest.raises(UserError, match=f"/ok/big: SHA-256 is {compute_sha256(PAYLOAD)}, expected"):
        download_archive(server, content=b"what was published")
    assert not list(OUTPUT_DIRECTORY.glob("*big*"))

    write_file(OUTPUT_DIRECTORY / "big.tar", b"mine")
    with pytest.raises(UserError, match=r"big\.tar: SHA-256 is .*: move or delete"):
        download_archive(server)
    assert (OUTPUT_DIRECTORY / "big.tar").read_bytes() == b"mine"


def test_download_rejects_locked_directory(server):
    with (
        FileLock(OUTPUT_DIRECTORY / ".download.lock"),
        pytest.raises(UserError, match="another download"),
    ):
        download_archive(server)


def test_failure_report_lists_each_failure_category(server):
    with pytest.raises(ImageError) as decode_error:
        decode_image(write_file(Path("page"), b"<html>"), min_side=1)
    server.files |= {"a": encode_png("a"), "page": b"<html>", "huge": PAYLOAD * 6}
    expected = {
        f"{server.url}/ok/gone": ("dead", "HTTP 404"),
        f"{server.url}/loop/a": ("dead", "reached the limit of 10 redirects"),
        f"{server.url}/endless/a": ("too large", "size exceeds the limit of 1 MiB"),
        f"{server.url}/ok/huge": ("too large", "size exceeds the limit of 1 MiB"),
        f"{server.url}/ok/page": ("not an image", str(decode_error.value)),
        Path("urls.csv").resolve().as_uri(): (
            "dead",
            "unsupported URL scheme: expected http or https",
        ),
    }
    rows = "".join(f"x,{url},\n" for url in expected) + f"x,{server.url}/ok/a,{'0' * 64}\n"
    expected[f"{server.url}/ok/a"] = (
        "changed",
        f"SHA-256 is {compute_sha256(encode_png('a'))}, expected {'0' * 64}",
    )

    summary = download_url_lists(
        [write_file(Path("urls.csv"), f"label,url,sha256\n{rows}")],
        None,
        OUTPUT_DIRECTORY,
        NO_DELAY,
        max_image_bytes=1 << 20,
    )

    report = [
        json.loads(line)
        for line in (OUTPUT_DIRECTORY / FAILURE_REPORT_FILE).read_text().splitlines()
    ]
    assert {row["url"]: (row["fault"], row["cause"]) for row in report} == expected
    assert report[0]["where"] == "urls.csv, line 2"
    assert summary.image_count == 0
    assert [path.name for path in OUTPUT_DIRECTORY.rglob("*") if "lock" not in path.name] == [
        FAILURE_REPORT_FILE
    ]


def test_download_times_out_on_unresponsive_host(server):
    with pytest.raises(UserError, match=r"timed out after 0\.2 s"):
        download_archive(server, "unresponsive", policy=RetryPolicy(timeout_seconds=0.2))


def test_download_aborts_below_minimum_transfer_rate(server):
    with pytest.raises(UserError, match="transfer rate is below the minimum"):
        download_archive(server, "slow", policy=RetryPolicy(timeout_seconds=1))


def test_url_list_downloads_concurrently_and_escapes_labels(server):
    server.barrier = threading.Barrier(4)
    server.files |= {name: encode_png(name) for name in "abcd"}
    pairs = zip(["../up", "../up", "Zoë", "Zoë"], "abcd", strict=True)
    rows = "".join(f"{server.url}/concurrent/{name};{label}\r\n" for label, name in pairs)

    download_url_lists(
        [write_file(Path("urls.csv"), f"\ufeffImage URL;Class\r\n{rows}")], None, OUTPUT_DIRECTORY
    )

    assert [path.parent.name for path in list_visible_files(OUTPUT_DIRECTORY)] == [
        "%2E.%2Fup"
    ] * 2 + ["Zoë"] * 2
    assert {path.read_bytes() for path in list_visible_files(OUTPUT_DIRECTORY)} == {
        encode_png(name) for name in "abcd"
    }


def test_facescrub_lists_download_and_preprocess_with_boxes(server, shared):
    image_paths = sorted((shared / "data/facescrub/images").glob("*/*"))[::10]
    server.files |= {compute_sha256(path.read_bytes()): path.read_bytes() for path in image_paths}
    rows = []
    for path in sorted((shared / "data/facescrub").glob("*.txt")):
        for number, line in enumerate(path.read_text().splitlines()):
            cells = line.split("\t")
            if cells[-1] in server.files or number == 0:
                rows.append("\t".join([*cells[:3], f"{server.url}/ok/{cells[5]}", *cells[4:]]))
    write_file(Path("actors.txt"), "\n".join(rows))
    people = ["--class=peri gilpin", "--class=Daniel_Radcliffe"]

    first = run_command(
        "facecli", "data", "get", "actors.txt", "--into", OUTPUT_DIRECTORY, *people, expect=1
    )
    server.requests.clear()
    summary = download_url_lists([Path("actors.txt")], None, OUTPUT_DIRECTORY)

    assert "Failed URLs: 1 dead." in first.stderr
    assert summary.image_count == len(image_paths)
    fetched_first = {
        compute_sha256(path.read_bytes()) for path in OUTPUT_DIRECTORY.glob("Peri Gilpin/*")
    }
    assert fetched_first
    assert not fetched_first & {name for name, _ in server.requests}
    dataset = preprocess_dataset(data=OUTPUT_DIRECTORY)
    assert (len(dataset.labels), len({e.path for e in dataset.entries})) == (6, len(image_paths))
    assert all(entry.box and not entry.skipped for entry in dataset.entries)


@pytest.mark.parametrize(
    ("signal_number", "exit_code"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)]
)
def test_interrupted_download_leaves_no_partial_image_and_resumes(server, signal_number, exit_code):
    server.files["a"] = encode_png("a")
    write_file(
        Path("urls.csv"),
        f"label,url,sha256\nx,{server.url}/stalled/a,{compute_sha256(encode_png('a'))}\n",
    )
    command = ["facecli", "data", "get", "urls.csv", f"--into={OUTPUT_DIRECTORY}"]
    with subprocess.Popen(
        command, env=build_environment(), stderr=subprocess.PIPE, text=True
    ) as process:
        while process.poll() is None and not any(
            p.stat().st_size for p in OUTPUT_DIRECTORY.glob("x/.*")
        ):
            time.sleep(0.02)
        process.send_signal(signal_number)
        assert "Traceback" not in process.communicate()[1]
    assert (process.returncode, list_visible_files(OUTPUT_DIRECTORY)) == (exit_code, [])

    server.released.set()
    download_url_lists([Path("urls.csv")], None, OUTPUT_DIRECTORY)

    assert [path.read_bytes() for path in list_visible_files(OUTPUT_DIRECTORY)] == [encode_png("a")]
    assert server.requests == [("a", 0), ("a", 999)]


def test_restricted_dataset_error_gives_access_instructions():
    with pytest.raises(UserError, match="by permission only: request access at http"):
        download_dataset("casia", load_catalog()["casia"], OUTPUT_DIRECTORY)
    assert not OUTPUT_DIRECTORY.exists()


def test_catalog_entries_have_recipe_and_checksums_or_access_instructions():
    for dataset in load_catalog().values():
        assert bool(dataset.files) != bool(dataset.access_instructions)
        assert all(len(bytes.fromhex(file.sha256)) == 32 for file in dataset.files.values())
        assert dataset.recipe in list_recipe_files()
