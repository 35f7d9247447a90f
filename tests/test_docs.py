"""The manual agrees with the product."""

import re

import pytest

from tests.support.color_model import encode_solid_image, write_color_model
from tests.support.environment import REPOSITORY, run_command

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    ("page", "command"),
    [
        ("params.md", "python docs/params.py"),
        ("commands.md", "typer pipeline.cli utils docs --name facecli"),
    ],
)
def test_generated_reference_is_current(page, command):
    written = (REPOSITORY / "docs" / page).read_text()

    assert written == run_command(*command.split(), cwd=REPOSITORY).stdout, "run `make docs`"


def test_every_link_resolves():
    broken = []
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in list_anchors(target)):
                broken.append(f"{page.name}: {file}#{anchor}")

    assert broken == []


def test_readme_lists_every_page():
    assert [
        page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text()
    ] == []


def list_anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_onnxruntime_example_predicts_expected_label(tmp_path):
    (example,) = re.findall(
        r"```python\n(.*?)```", (REPOSITORY / "docs/model.md").read_text(), re.S
    )
    write_color_model(tmp_path / "models/model.onnx")
    (tmp_path / "image.jpg").write_bytes(encode_solid_image("blue"))

    assert run_command("python", "-c", example, cwd=tmp_path).stdout == "blue\n"
