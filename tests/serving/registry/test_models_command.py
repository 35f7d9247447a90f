"""`facecli models show`, which needs only the base install."""

import json
import sys

import pytest

from serving.errors import UserError
from serving.runtime.model_card import read_model_card
from tests.support.color_model import write_color_model
from tests.support.environment import run_command

GIT = ("git", "-c", "user.name=test", "-c", "user.email=test@localhost")
WITHOUT_EXTRAS = (
    "import sys; sys.modules.update(dict.fromkeys(['mlflow', 'dvc', 'tensorflow']));"
    "from pipeline.cli import main; main()"
)


def test_show_prints_run_data_version_and_commits(tmp_path):
    origin = {"run_id": "ab" * 16, "data_hash": "cd" * 16, "git_commit": "ef" * 20}
    write_color_model(tmp_path / "copy.onnx", **origin)
    run_command("git", "init", cwd=tmp_path)
    for run_id in ("an earlier run", origin["run_id"], "a later run"):
        (tmp_path / "metrics.json").write_text(json.dumps({"run_id": run_id}))
        run_command("git", "add", "metrics.json", cwd=tmp_path)
        run_command(*GIT, "commit", "-m", run_id, cwd=tmp_path)

    result = run_command(
        sys.executable, "-c", WITHOUT_EXTRAS, "models", "show", "copy.onnx", cwd=tmp_path
    )

    fields = {line[:13].strip(): line[14:] for line in result.stdout.splitlines()}
    assert [fields[key] for key in ("MLflow run", "Data version", "Trained from")] == [
        *origin.values()
    ]
    assert (
        fields["Recorded in"]
        == run_command("git", "rev-parse", "HEAD~", cwd=tmp_path).stdout.strip()
    )


@pytest.mark.parametrize("fraction", [0, 0.5])
def test_truncated_model_file_is_rejected(tmp_path, fraction):
    path = write_color_model(tmp_path / "model.onnx")
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(UserError, match="truncated"):
        read_model_card(path)
