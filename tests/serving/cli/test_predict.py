import csv
import io
import json
import os
import subprocess
import sys

import onnx
import pytest

from serving.predictor import Predictor
from serving.runtime.session import Session
from tests.support.color_model import encode_solid_image, write_color_model
from tests.support.environment import BIN, run_command
from tests.support.waiting import wait_until


@pytest.fixture
def project_directory(tmp_path):
    write_color_model(tmp_path / "models/model.onnx")
    (tmp_path / "images/more").mkdir(parents=True)
    files = {
        "a.jpg": encode_solid_image("red", format="BMP"),
        'b, "파랑" é.png': encode_solid_image("blue", format="PNG"),
        "more/dark.jpg": encode_solid_image((30, 10, 10)),
        "more/movie.mp4": b"...",
    }
    for name, content in files.items():
        (tmp_path / "images" / name).write_bytes(content)
    return tmp_path


def parse_jsonl(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


def run_predict(project_directory, *arguments, **options):
    return run_command("facecli", "predict", *arguments, cwd=project_directory, **options)


def test_predictions_go_to_stdout_and_messages_to_stderr(project_directory):
    result = run_predict(project_directory, "images", "--format", "jsonl")

    predictions = parse_jsonl(result)
    assert [
        (prediction["path"], prediction["status"], prediction["label"])
        for prediction in predictions
    ] == [
        ("images/a.jpg", "ok", "red"),
        ('images/b, "파랑" é.png', "ok", "blue"),
        ("images/more/dark.jpg", "unknown", None),
    ]
    assert list(predictions[0]) == ["path", "status", "label", "confidence", "box", "top", "error"]
    assert predictions[2]["top"][0]["label"] == "red"
    assert "models/model.onnx on " in result.stderr
    assert "1 .mp4" in result.stderr


def test_no_unknown_option_returns_top_label(project_directory):
    (prediction,) = parse_jsonl(
        run_predict(project_directory, "images/more", "--format=jsonl", "--no-unknown")
    )

    assert (prediction["status"], prediction["label"]) == ("ok", "red")


def test_unreadable_image_gets_error_status_and_exit_code_1(project_directory):
    (project_directory / "images/a0.jpg").write_text("not an image")
    os.mkfifo(project_directory / "images/a1.jpg")

    predictions = parse_jsonl(run_predict(project_directory, "images", "--format=jsonl", expect=1))

    assert [prediction["status"] for prediction in predictions] == [
        "ok",
        "error",
        "error",
        "ok",
        "unknown",
    ]
    assert "not an image" in predictions[1]["error"]


def test_stdin_paths_keep_their_order(project_directory):
    lines = "images/more/dark.jpg\r\n\r\nmissing.jpg\r\nimages/a.jpg\r\n"

    predictions = parse_jsonl(
        run_predict(project_directory, "-", "--format=jsonl", stdin=lines, expect=1)
    )

    assert [prediction["status"] for prediction in predictions] == ["unknown", "error", "ok"]


@pytest.mark.parametrize(
    "options",
    [[], ["--sort-into=sorted", "--annotate=annotated"], ["--output=predictions.jsonl"]],
    ids=["stdout", "directories", "file"],
)
def test_result_is_written_while_stdin_stays_open(project_directory, options):
    name = "predictions.jsonl.partial" if "--output=predictions.jsonl" in options else "stdout"
    output_path = project_directory / name
    command = [BIN / "facecli", "predict", "--format=jsonl", *options]

    with (
        (project_directory / "stdout").open("w") as stdout,
        subprocess.Popen(
            command, cwd=project_directory, stdin=subprocess.PIPE, stdout=stdout, bufsize=0
        ) as process,
    ):
        for count, path in enumerate([b"images/a.jpg\n\n", b"images/more/dark.jpg\n"], 1):
            process.stdin.write(path)
            wait_until(
                lambda count=count: (
                    output_path.exists() and output_path.read_text().count("\n") == count
                )
            )

    assert process.returncode == 0


def test_s3_argument_keeps_repeated_slashes(facecli):
    stderr = facecli("predict", "s3://bucket/a//b.jpg", expect=2).stderr

    assert "s3://bucket/a//b.jpg: S3 input requires" in stderr


def test_csv_preserves_names_and_escapes_formulas(project_directory):
    write_color_model(project_directory / "models/model.onnx", labels=["=cmd()", "-1", "007"])

    assert run_predict(project_directory, "images", "--output", "predictions.csv").stdout == ""

    predictions = list(
        csv.DictReader(io.StringIO((project_directory / "predictions.csv").read_text("utf-8")))
    )
    assert [prediction["label"] for prediction in predictions] == ["'=cmd()", "007", ""]
    assert predictions[1]["path"] == 'images/b, "파랑" é.png'
    assert predictions[0]["top2_label"] == "-1"


def test_table_escapes_control_characters_and_invalid_bytes(project_directory):
    (project_directory / "images" / os.fsdecode(b"\x1b[2J\xff.jpg")).write_bytes(
        encode_solid_image("green")
    )

    header, first, *_ = run_predict(project_directory, "images").stdout.splitlines()

    assert header.split() == ["LABEL", "CONFIDENCE", "PATH"]
    assert first.split()[::2] == ["green", r"images/\x1b[2J\udcff.jpg"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing"], "missing: no such file or directory"),
        (["models"], "models: no images found"),
        (["images", "--model", "other.onnx"], "other.onnx: no such model"),
        (["images", "--model", "images/a.jpg"], "images/a.jpg: not an ONNX file"),
        (["images", "--output", "images/a.jpg"], "expected a prediction file"),
        (["images", "--output", "predictions.json"], "or pass --format"),
        (["images", "--model", "models:/none@champion"], "mlflow.db does not exist"),
    ],
)
def test_usage_error_exits_2_with_one_line(project_directory, arguments, message):
    result = run_predict(project_directory, *arguments, expect=2)

    assert result.stdout == ""
    assert len(result.stderr.splitlines()) == 1
    assert message in result.stderr


def test_omitted_output_name_does_not_overwrite_video(project_directory):
    video = project_directory / "images/0.mov"
    video.write_bytes(b"\0\0\0\x14ftypqt  ")

    result = run_predict(
        project_directory, "--format=csv", "--output", video, "images/a.jpg", expect=2
    )

    assert "expected a prediction file" in result.stderr
    assert video.read_bytes() == b"\0\0\0\x14ftypqt  "


def test_directory_of_generated_symlinks_reports_skipped_count(project_directory):
    run_predict(project_directory, "images", "--sort-into", "sorted")

    result = run_predict(project_directory, "sorted", "--sort-into", "sorted", expect=2)

    assert "Skipped 3 files that facecli generated" in result.stderr


def test_explain_accepts_undecodable_and_long_file_names(project_directory):
    undecodable_path = project_directory / os.fsdecode(b"\xff" * 10 + b".jpg")
    longest_path = project_directory / f"{'x' * 251}.jpg"
    for path in (undecodable_path, longest_path):
        path.write_bytes(encode_solid_image("red"))
        result = run_command(
            "facecli", "explain", path, cwd=project_directory, env={"PYTHONIOENCODING": "utf-8"}
        )
        assert result.stdout.endswith(".explained.png\n")


def test_python_api_accepts_single_string_path(project_directory, monkeypatch):
    monkeypatch.chdir(project_directory)
    predictor = Predictor.load()

    assert [prediction.label for prediction in predictor.predict("images")] == ["red", "blue", None]
    (prediction,) = predictor.predict_image("images/a.jpg")
    assert (prediction.path, prediction.label) == ("images/a.jpg", "red")
    with pytest.raises(TypeError, match="not list"):
        predictor.predict_image(["images/a.jpg"])


def test_newer_or_foreign_model_is_rejected(project_directory):
    path = write_color_model(project_directory / "models/model.onnx", format_version=3)
    assert "upgrade facecli" in run_predict(project_directory, "images", expect=2).stderr

    model = onnx.load(path)
    del model.metadata_props[:]
    onnx.save(model, path)
    assert "not exported by facecli" in run_predict(project_directory, "images", expect=2).stderr


def test_device_cuda_never_falls_back_to_cpu(project_directory):
    if Session(project_directory / "models/model.onnx").device.name == "cuda":
        assert " on cuda" in run_predict(project_directory, "images", "--device", "cuda").stderr
    else:
        assert (
            "device cuda is not available: "
            in run_predict(project_directory, "images", "--device", "cuda", expect=2).stderr
        )
        assert " on cpu (" in run_predict(project_directory, "images").stderr


def test_predict_does_not_import_slow_packages(project_directory):
    result = run_predict(project_directory, "images", env={"PYTHONPROFILEIMPORTTIME": "1"})

    modules = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    imported = {module.split(".")[0] for module in modules}
    assert "onnxruntime" in imported
    assert not imported & {"tensorflow", "keras", "mlflow", "dvc", "fastapi", "onnx"}
    # The entry point is in `pipeline.cli`, which must not import the rest of its package.
    assert {name.split(".")[1] for name in modules if name.startswith("pipeline.")} == {"cli"}


def test_broken_pipe_exits_141_without_error_message(project_directory):
    for index in range(3000):
        os.link(project_directory / "images/a.jpg", project_directory / f"images/{index}.jpg")
    command = "facecli predict images --format jsonl | head -1; exit $PIPESTATUS"

    result = run_command("bash", "-c", command, cwd=project_directory, expect=141)

    assert result.stdout.count("\n") == 1
    assert len(result.stderr.splitlines()) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="CPU affinity")
def test_cpu_count_respects_affinity():
    code = "from serving.common.parallel import get_cpu_count; print(get_cpu_count())"
    cpu = min(os.sched_getaffinity(0))

    assert run_command("taskset", "-c", cpu, sys.executable, "-c", code).stdout == "1\n"


def test_python_api_preserves_order_across_batches(project_directory):
    colors = ["red", "green", "blue", "blue", "green"] * 30
    paths = [project_directory / f"{index}.jpg" for index in range(len(colors))]
    for path, color in zip(paths, colors, strict=True):
        path.write_bytes(encode_solid_image(color))

    predictions = Predictor.load(project_directory / "models/model.onnx").predict(paths)

    assert [prediction.label for prediction in predictions] == colors
