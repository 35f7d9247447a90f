"""`facecli recipes`"""

from typing import Annotated

import typer

from serving.errors import require_extra


def show_recipes(
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="Print this recipe's file.")
    ] = None,
) -> None:
    """List the recipes for `init --recipe`, with their published and expected accuracy."""
    with require_extra("train"):
        from pipeline.scaffold.recipes import (
            find_recipe_file,
            list_recipe_files,
            read_recipe_header,
        )

    if name:
        print(find_recipe_file(name).read_text(encoding="utf-8"), end="")
        return

    from rich.console import Console
    from rich.table import Column, Table

    columns = Column("Recipe", no_wrap=True), "Description", "Published", "Expected"
    table = Table(*columns, box=None, pad_edge=False)
    for recipe, path in list_recipe_files().items():
        header = read_recipe_header(path)
        table.add_row(recipe, header.summary, header.published, header.expected)
    console = Console(markup=False, highlight=False)
    # Do not wrap rows when the output is piped.
    console.width = console.width if console.is_terminal else 1000
    console.print(table)
