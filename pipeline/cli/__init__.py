"""The `facecli` command: the training commands, and the inference commands of `serving.cli`."""

import io
import sys

import typer

import serving.cli
from pipeline.cli import (
    compare,
    data,
    evaluate,
    forget,
    init,
    models,
    recipes,
    review,
    stage,
    sweep,
)
from serving.cli.exits import handle_errors

app = typer.Typer(
    help="Train, track and run image classifiers and face recognizers.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("init")(init.init_project)
app.command()(sweep.sweep)
app.command()(compare.compare)
app.command()(evaluate.evaluate)
app.command("review")(review.review_labels)
app.command("forget")(forget.forget_label)
app.command("recipes")(recipes.show_recipes)
app.command(hidden=True)(stage.stage)
app.add_typer(serving.cli.app)
app.add_typer(models.app, name="models")
app.add_typer(data.app, name="data")


def main() -> None:
    # A file name may not be representable in the terminal's encoding.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    with handle_errors():
        app()
