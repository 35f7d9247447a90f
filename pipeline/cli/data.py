"""`facecli data`"""

import logging
import shlex
from pathlib import Path
from typing import Annotated

import typer

from serving.cli.exits import EXIT_PARTIAL_FAILURE
from serving.errors import UserError, require_extra

logger = logging.getLogger(__name__)

app = typer.Typer(no_args_is_help=True, help="Download public data sets, or images by URL.")


@app.command("list")
def list_datasets() -> None:
    """List the public data sets that `get` can download."""
    with require_extra("train"):
        from pipeline.downloads.public_datasets import load_catalog

    for name, dataset in load_catalog().items():
        suffix = " (by permission)" if dataset.access_instructions else ""
        print(f"{name:18}{dataset.description}{suffix}")


@app.command("get")
def download_data(
    sources: Annotated[
        list[str],
        typer.Argument(metavar="NAME|LIST...", help="One data set, or tables of labels and URLs."),
    ],
    output_directory: Annotated[
        Path | None,
        typer.Option("--into", metavar="DIR", help="Default: the data set's name, or `photos`."),
    ] = None,
    classes: Annotated[
        list[str] | None,
        typer.Option(
            "--class", metavar="LABEL", help="Download only this class of a URL list. Repeatable."
        ),
    ] = None,
) -> None:
    """Download and verify the files. Rerun it to resume, or to retry failed URLs."""
    with require_extra("train"):
        from pipeline.downloads.public_datasets import download_dataset, load_catalog

    name, catalog = sources[0], load_catalog()
    if name in catalog and len(sources) == 1:
        if classes:
            raise UserError(
                f"--class: applies only to URL lists, got {name}: use preprocess.classes"
            )
        directory = output_directory or Path(name)
        download_dataset(name, catalog[name], directory)
        logger.info(
            "Downloaded %s to %s; checksums verified. Credit: %s.",
            name,
            directory,
            catalog[name].credit,
        )
        logger.info("Next: %s --recipe %s", _format_init_command(directory), catalog[name].recipe)
        return
    for source in sources:
        if not Path(source).is_file():
            raise UserError(
                f"{source}: no such file: expected URL lists, or one of {', '.join(catalog)}"
            )
    _download_listed_images(
        [Path(source) for source in sources], classes or None, output_directory or Path("photos")
    )


def _download_listed_images(
    list_paths: list[Path], classes: list[str] | None, directory: Path
) -> None:
    from pipeline.downloads.url_lists import FAILURE_REPORT_FILE, download_url_lists

    summary = download_url_lists(list_paths, classes, directory)
    counts = ", ".join(
        f"{count} {category}" for category, count in summary.failure_counts.most_common()
    )
    failure_message = f"Failed URLs: {counts}. See {directory / FAILURE_REPORT_FILE}."
    if not summary.image_count:
        raise UserError(f"no image was downloaded. {failure_message}")
    logger.info("%s contains %d of the listed images.", directory, summary.image_count)
    if counts:
        logger.warning("%s", failure_message)
    logger.info("Next: %s", _format_init_command(directory))
    if counts:
        raise typer.Exit(EXIT_PARTIAL_FAILURE)


def _format_init_command(directory: Path) -> str:
    return f"facecli init my-project --data {shlex.quote(str(directory))}"
