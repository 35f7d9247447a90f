"""Tests of `predict --output`, which is atomic and resumable."""

import hashlib
import json
import os
import resource
import shutil
import signal
import subprocess
import zlib
from contextlib import contextmanager, suppress
from importlib.metadata import version
from itertools import chain
from pathlib import Path

import pyarrow.parquet
import pytest

from serving.batch.formats import create_formatter
from serving.batch.resumable_writer import open_resumable_writer
from serving.cli.outputs import resolve_format
from serving.common.predictions import LabelScore, Prediction
from serving.common.project import Project
from serving.errors import UserError
from serving.media.discovery import InputFile
from serving.predictor import Predictor
from tests.support.color_model import encode_solid_image, write_color_model
from tests.support.environment import build_environment, run_command
from tests.support.waiting import wait_until

TOP_SCORES = (LabelScore("파랑", 0.75),)
NAMES = ["a.jpg", 'new\nline, "quoted".jpg', "crowd.jpg", os.fsdecode(b"\xff.jpg"), "z.jpg"]
PREDICTIONS = {
    NAMES[0]: [Prediction(NAMES[0], "error", error="corrupt")],
    NAMES[1]: [Prediction(NAMES[1], "no_face")],
    NAMES[2]: [
        Prediction(NAMES[2], "ok", "파랑", 0.75, (x, 0, x + 9, 9), TOP_SCORES) for x in range(3)
    ],
    NAMES[3]: [
        Prediction(NAMES[3], "unknown", None, 0.75, (x, 0, x + 9, 9), TOP_SCORES) for x in range(2)
    ],
    NAMES[4]: [Prediction(NAMES[4], "no_face")],
}
OUTPUT, PARTIAL, CHECKPOINT = Path("output"), Path("output.partial"), Path(".output.checkpoint")


@pytest.fixture(autouse=True)
def create_model_and_image(tmp_path):
    write_color_model(tmp_path / "models/model.onnx")
    (tmp_path / "a.jpg").write_bytes(encode_solid_image("red"))


def run_job(output_format="jsonl", *, interrupt_at=None, resume=False, names=NAMES, unknown=True):
    """Return the images that this run processed, and the status counts of the whole output."""
    processed_names = []
    writer_context = open_resumable_writer(
        Project(Path.cwd()),
        OUTPUT,
        output_format,
        create_formatter(output_format, ["파랑"]),
        Path("models/model.onnx"),
        {"--unknown": unknown},
        "required" if resume else "auto",
        commit_interval_seconds=0,
    )
    with suppress(KeyboardInterrupt), writer_context as writer:
        for input_file in writer.skip_completed(InputFile(Path(name)) for name in names):
            if len(processed_names) == interrupt_at:
                raise KeyboardInterrupt
            writer.write(PREDICTIONS[str(input_file.path)])
            processed_names.append(str(input_file.path))
    return processed_names, writer.status_counts


def list_output_files():
    return sorted(set(os.listdir()) - {"models", "a.jpg"})  # noqa: PTH208


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize("output_format", ["table", "csv", "jsonl", "parquet"])
@pytest.mark.parametrize("interrupt_at", range(len(NAMES)))
def test_resumed_output_equals_uninterrupted_output(output_format, interrupt_at, resume):
    _, status_counts = run_job(output_format)
    expected_output = OUTPUT.read_bytes()
    OUTPUT.unlink()
    run_job(output_format, interrupt_at=interrupt_at)
    assert not OUTPUT.exists()
    if interrupt_at:
        # Simulate a kill: one complete and one truncated line after the checkpoint.
        line = (
            create_formatter(output_format, ["파랑"])
            .format_line(PREDICTIONS["crowd.jpg"][0])
            .encode()
        )
        PARTIAL.write_bytes(PARTIAL.read_bytes() + line + line[: line.index("파".encode()) + 1])

    assert run_job(output_format, resume=resume) == (NAMES[interrupt_at:], status_counts)
    assert OUTPUT.read_bytes() == expected_output
    assert list_output_files() == ["output"]


def test_parquet_matches_jsonl_predictions():
    run_job("parquet")

    expected = [prediction.as_dict() for prediction in chain(*PREDICTIONS.values())]
    for record in expected:
        record["path"] = record["path"].replace("\udcff", r"\udcff")
    assert pyarrow.parquet.read_table(OUTPUT).to_pylist() == expected


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda: write_color_model(Path("models/model.onnx"), "xyz"), {}, "the model changed"),
        (None, {"output_format": "csv"}, "--format changed from 'jsonl' to 'csv'"),
        (None, {"unknown": False}, "--unknown changed"),
        (None, {"names": NAMES[1:]}, "first 3 images differ"),
        (None, {"names": NAMES[:2]}, "first 3 images differ"),
        (lambda: Path("a.jpg").write_text("another"), {}, "first 3 images differ"),
        (lambda: os.truncate(PARTIAL, 20), {}, "modified or truncated"),
        (lambda: PARTIAL.write_bytes(PARTIAL.read_bytes().upper()), {}, "modified or truncated"),
        (lambda: CHECKPOINT.write_text("{"), {}, "is corrupt"),
    ],
)
def test_mismatched_job_fails_with_resume_and_restarts_without(change, options, message):
    run_job(interrupt_at=3)
    if change:
        change()
    partial_content = PARTIAL.read_bytes()

    with pytest.raises(UserError, match=message):
        run_job(resume=True, **options)

    assert PARTIAL.read_bytes() == partial_content
    assert run_job(**options)[0] == options.get("names", NAMES)
    restarted_output = OUTPUT.read_bytes()
    run_job(**options)
    assert OUTPUT.read_bytes() == restarted_output


@pytest.mark.parametrize(("resume", "expected_names"), [(False, NAMES), (True, NAMES[3:])])
def test_changed_timestamp_restarts_job_unless_resume_is_given(resume, expected_names):
    run_job(interrupt_at=3)
    os.utime("a.jpg", (0, 0))

    assert run_job(resume=resume)[0] == expected_names


def test_restarted_job_can_be_interrupted_and_resumed():
    run_job(interrupt_at=3)
    run_job(interrupt_at=2, names=NAMES[::-1])

    assert run_job(names=NAMES[::-1])[0] == NAMES[::-1][2:]
    assert len(OUTPUT.read_bytes().splitlines()) == 8


def test_version_1_checkpoint_is_resumed():
    run_job(interrupt_at=1)
    stored_checkpoint = {
        "settings": {
            "--unknown": "True",
            "--format": "'jsonl'",
            "the model": hashlib.sha256(Path("models/model.onnx").read_bytes()).hexdigest(),
            "facecli's version": version("facecli"),
        },
        "photos": 1,
        "photos_checksum": zlib.crc32(b"a.jpg\0%d\0" % Path("a.jpg").stat().st_size),
        "statuses": {"error": 1},
        "size": PARTIAL.stat().st_size,
        "checksum": zlib.crc32(PARTIAL.read_bytes()),
    }
    CHECKPOINT.write_text(json.dumps(stored_checkpoint))

    assert run_job() == (NAMES[1:], {"error": 1, "no_face": 2, "ok": 3, "unknown": 2})


@pytest.mark.parametrize("deleted_directory", [None, "sorted", "sorted/rose"])
def test_rerun_of_interrupted_sort_leaves_complete_directory(
    facecli, monkeypatch, deleted_directory
):
    Path("b.jpg").write_bytes(encode_solid_image("blue"))
    arguments = ["predict", "a.jpg", "b.jpg", "--sort-into=sorted", "--output=output"]
    facecli(*arguments)
    write_color_model(Path("models/model.onnx"), ("rose", "lime", "navy"))
    predict_files = Predictor.predict_files

    def interrupt_after_first_image(predictor, inputs, **options):
        yield from predict_files(predictor, [next(iter(inputs))], **options)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Predictor, "predict_files", interrupt_after_first_image)
        facecli(*arguments, expect=130)
    if deleted_directory:
        shutil.rmtree(deleted_directory)

    stderr = facecli(*arguments).stderr

    assert ("Restarting" if deleted_directory else "Resuming after 1 images") in stderr
    assert sorted(map(str, Path("sorted").glob("*/*"))) == [
        "sorted/navy/b.jpg",
        "sorted/rose/a.jpg",
    ]


def test_existing_output_keeps_content_until_completion_and_permissions_after():
    OUTPUT.write_text("old")
    OUTPUT.chmod(0o600)

    run_job(interrupt_at=2)
    assert (OUTPUT.read_text(), PARTIAL.stat().st_mode & 0o777) == ("old", 0o600)

    run_job(resume=True)
    assert (OUTPUT.read_bytes().count(b"\n"), OUTPUT.stat().st_mode & 0o777) == (8, 0o600)


def test_partial_file_without_checkpoint_is_preserved():
    PARTIAL.write_text("user data")

    with pytest.raises(UserError, match="move or delete it"):
        run_job()

    assert PARTIAL.read_text() == "user data"


def test_read_only_output_is_rejected(monkeypatch):
    OUTPUT.touch(0o444)
    if os.geteuid() == 0:  # Root bypasses file permissions.
        monkeypatch.setattr(os, "access", lambda *_: False)

    with pytest.raises(PermissionError, match="read-only"):
        run_job()


@pytest.mark.parametrize("output", [None, Path("-"), Path("/dev/stdout")])
def test_resume_and_parquet_require_file_output(output):
    for output_format, resume in (("csv", True), ("parquet", False)):
        with pytest.raises(UserError, match="requires --output FILE"):
            resolve_format(output, output_format, resume)


COMMAND = ["facecli", "predict", "--output", "output", "--format", "jsonl"]


@contextmanager
def start_unfinished_job():
    """Yield a job that has a checkpoint and is blocked on stdin, and the paths sent to it."""
    paths = "missing.jpg\n" + "a.jpg\n" * 1023
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(COMMAND, env=build_environment(), bufsize=0, **pipes) as job:
        job.stdin.write(paths.encode())
        job.stderr.readline()  # The first message follows start-up.
        wait_until(lambda: json.loads(CHECKPOINT.read_text())["photos"])
        yield job, paths


@pytest.mark.parametrize(
    ("signal_number", "exit_code"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)]
)
def test_job_locks_output_and_resumes_after_signal(signal_number, exit_code):
    with start_unfinished_job() as (job, paths):
        if signal_number == signal.SIGKILL:
            assert (
                "locked by another running job" in run_command(*COMMAND, "a.jpg", expect=2).stderr
            )
        job.send_signal(signal_number)
        assert job.wait(60) == exit_code
        assert b"Traceback" not in job.stderr.read()
    assert not OUTPUT.exists()

    # Exit code 1 reports the error prediction from before the interruption.
    assert "Resuming after" in run_command(*COMMAND, stdin=paths, expect=1).stderr

    assert [json.loads(line)["path"] for line in OUTPUT.read_text().splitlines()] == paths.split()
    assert list_output_files() == ["output"]


def test_full_disk_reports_error_and_job_resumes():
    paths = "a.jpg\n" * 200

    result = subprocess.run(
        COMMAND,
        input=paths,
        env=build_environment(),
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000)),
    )

    assert result.returncode == 2
    assert result.stderr.splitlines()[-1] == "error: output: File too large"
    assert not OUTPUT.exists()
    assert "Resuming after" in run_command(*COMMAND, "--resume", stdin=paths).stderr
    assert len([json.loads(line) for line in OUTPUT.read_text().splitlines()]) == 200


def test_full_stdout_reports_error_and_redirected_file_is_appended():
    script = (
        "echo existing > log; facecli predict a.jpg --output /dev/stdout >> log;"
        "facecli predict a.jpg > /dev/full"
    )

    result = run_command("sh", "-c", script, expect=2)

    assert result.stderr.splitlines()[-1] == "error: stdout: No space left on device"
    assert [line.split()[0] for line in Path("log").read_text().splitlines()] == [
        "existing",
        "LABEL",
        "red",
    ]
