"""The README's commands, run in a fresh clone."""

import json
import re
import subprocess

from tests.support.images import write_color_dataset


def test_readme_commands_succeed_in_fresh_clone(clone, user_environment):
    readme = (clone / "README.md").read_text()
    script = "".join(re.findall(r"```sh\n(.*?)```", readme, re.DOTALL))
    assert "make run" in script
    (program,) = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)
    # `make test` would run the test suite recursively.
    script = re.sub(r"(?m)^make test.*$", "", script) + 'python -c "$0"\n'
    write_color_dataset(clone.parent / "labelled-images", red=20, blue=20)
    write_color_dataset(clone.parent / "new-images", start=100, blue=2)

    result = subprocess.run(
        ["bash", "-ec", script, program],
        cwd=clone,
        env=user_environment,
        capture_output=True,
        text=True,
    )

    assert result.returncode == 0, result.stdout + result.stderr
    assert json.loads((clone / "metrics.json").read_text())["test"]["accuracy"] >= 0.95
    predictions = re.findall(r"(?m)^(s\d\d) .*images/(s\d\d)_", result.stdout)
    assert sum(label == person for label, person in predictions) >= 34
    assert re.search(r"(?m)^blue .*new-images/blue/100.png", result.stdout)
    assert re.search(r"(?m)^\S*new-images/blue/100.png ok blue", result.stdout)
    # `mlflow ui` runs on this interpreter, and does not import facecli.
    probe = "import os; print(os.environ['MLFLOW_DISABLE_TELEMETRY'])"
    command = [clone / ".venv/bin/python", "-c", probe]
    assert subprocess.check_output(command, env=user_environment, text=True) == "true\n"
