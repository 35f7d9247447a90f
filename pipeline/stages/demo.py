"""Install the demo faces in data/ and images/ if those are missing or empty."""

from pathlib import Path

from pipeline.datasets.demo import CREDIT, DEMO_VERSION, install_demo_data
from pipeline.params.schema import Params
from pipeline.paths import DATA, DATA_POINTER

MARKER_DIRECTORY = Path("build/demo")


def main(_params: Params) -> None:
    install_demo_data(DATA, Path("images"), DATA_POINTER)
    # data.dvc depends on these two files, which is what makes DVC run this stage first.
    MARKER_DIRECTORY.mkdir(parents=True, exist_ok=True)
    (MARKER_DIRECTORY / "credit.txt").write_bytes(CREDIT.encode())
    (MARKER_DIRECTORY / "version.txt").write_bytes(DEMO_VERSION.encode())
