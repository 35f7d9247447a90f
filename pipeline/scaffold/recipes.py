"""Recipes: params.yaml files that hold only the keys that differ from the defaults."""

import difflib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pipeline
from pipeline import DEFAULT_RECIPE
from pipeline.params.backbones import BACKBONES, EMBEDDER
from pipeline.params.keys import resolve_dotted_key
from serving.common.yaml_files import parse_yaml, read_yaml
from serving.errors import UserError

_PATH_KEYS = ("backbone", "against", "detector", "embedder")


@dataclass(frozen=True)
class RecipeHeader:
    """The fields of the comment at the top of a recipe."""

    summary: str
    published: str  # empty unless the recipe reproduces a published study
    expected: str


def get_template_directory() -> Path:
    """Return the directory of dvc.yaml and recipes/: in the wheel, or the checkout's root."""
    package = Path(pipeline.__file__).parent
    return package / "template" if (package / "template").is_dir() else package.parent


def list_recipe_files() -> dict[str, Path]:
    return {
        path.stem: path for path in sorted((get_template_directory() / "recipes").glob("*.yaml"))
    }


def find_recipe_file(name: str) -> Path:
    """Return the path of the built-in recipe `name`, or `name` itself if it is a file."""
    path = list_recipe_files().get(name, Path(name))
    if not path.is_file():
        matches = difflib.get_close_matches(name, list_recipe_files(), n=1)
        hint = f"did you mean {matches[0]}?" if matches else "run `facecli recipes` for a list"
        raise UserError(f"{name}: unknown recipe: {hint}")
    return path


def read_recipe_header(path: Path) -> RecipeHeader:
    text = path.read_text(encoding="utf-8")
    figures = dict(re.findall(r"^# (Published|Expected): (.*)", text, re.MULTILINE))
    summary = text.splitlines()[0].removeprefix("# ")
    return RecipeHeader(summary, figures.get("Published", ""), figures.get("Expected", ""))


def load_recipe(name: str, overrides: Sequence[str]) -> dict[str, Any]:
    """Return the content of recipe `name`, with each KEY=VALUE in `overrides` applied.

    A recipe without `models` has the default recipe's candidates.
    """
    path = find_recipe_file(name)
    content = {"recipe": path.stem, **read_yaml(path)}
    if "models" not in content:
        content["models"] = read_yaml(find_recipe_file(DEFAULT_RECIPE))["models"]
    for override in overrides:
        _apply_override(content, override)
    _resolve_local_paths(content)
    return content


def _apply_override(content: dict[str, Any], override: str) -> None:
    key, separator, value_text = override.partition("=")
    if not separator or not key.strip():
        raise UserError(f"--set {override}: expected KEY=VALUE, such as preprocess.size=128")
    key = key.strip()
    value = parse_yaml(value_text, f"--set {key}")
    try:
        _reject_misspelled_candidate(key, content)
        node, leaf = resolve_dotted_key(key, content)
        if key == f"models.{leaf}" and value is None:
            del node[leaf]
        else:
            node[leaf] = value
    except (LookupError, ValueError, TypeError) as error:
        raise UserError(f"--set {key}: the recipe has no such key") from error


def _reject_misspelled_candidate(key: str, content: dict[str, Any]) -> None:
    """Reject a name close to an existing candidate's, which would silently add a candidate."""
    match, candidates = re.match(r"models\.([^.]+)\.", key), content.get("models") or {}
    if not match or match[1] in candidates:
        return
    if matches := difflib.get_close_matches(match[1], candidates, n=1, cutoff=0.8):
        raise UserError(
            f"--set {key}: unknown candidate {match[1]}: did you mean {matches[0]}? "
            f"To add it, pass --set models.{match[1]}={{}} first"
        )


def _resolve_local_paths(node: dict[str, Any]) -> None:
    """Make weight paths absolute, because stages run in the project directory."""
    for key, value in node.items():
        if isinstance(value, dict):
            _resolve_local_paths(value)
        elif key in _PATH_KEYS and isinstance(value, str) and _is_local_path(value):
            node[key] = str(Path(value).expanduser().resolve())


def _is_local_path(value: str) -> bool:
    return value not in (*BACKBONES, EMBEDDER) and Path(value).expanduser().exists()
