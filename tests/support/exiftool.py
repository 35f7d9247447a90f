"""exiftool, as an independent reader and writer of XMP."""

import json
import shutil

from tests.support.environment import run_command, skip_unless_required


def run_exiftool(*arguments):
    if not shutil.which("exiftool"):
        skip_unless_required("exiftool is missing")
    return run_command("exiftool", *arguments).stdout


def read_tags(*paths):
    """Return each file's XMP tags, with structures intact, and any warning about its syntax."""
    return json.loads(run_exiftool("-json", "-struct", "-n", "-xmp:all", "-warning", *paths))


def format_regions(regions, size=(200, 100)):
    """Return the argument that sets MWG regions, each a name and (center x, center y, w, h)."""
    items = ",".join(
        f"{{{f'Name={name},' if name else ''}Type=Face,"
        f"Area={{X={x},Y={y},W={w},H={h},Unit=normalized}}}}"
        for name, (x, y, w, h) in regions
    )
    dimensions = f"{{W={size[0]},H={size[1]},Unit=pixel}}"
    return f"-RegionInfo={{AppliedToDimensions={dimensions},RegionList=[{items}]}}"


def write_tags(*commands):
    """Run several commands, each a list of assignments and a path, in one process."""
    arguments = [argument for command in commands for argument in (*command, "-execute")]
    run_exiftool(*arguments[:-1], "-common_args", "-overwrite_original")
