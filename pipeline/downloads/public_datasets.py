"""Downloads of the data sets in catalog.yaml. Files are stored as published."""

from pathlib import Path

from pydantic import BaseModel

from pipeline.downloads.transfer import (
    DEFAULT_POLICY,
    Downloader,
    DownloadError,
    RetryPolicy,
    map_downloads,
)
from serving.common.files import compute_file_sha256
from serving.common.progress import track_progress
from serving.common.yaml_files import read_yaml
from serving.errors import UserError
from serving.limits import MAX_DATASET_BYTES

_BYTES_PER_MEGABYTE = 1_000_000


class PublishedFile(BaseModel):
    url: str
    sha256: str


class PublicDataset(BaseModel):
    description: str
    credit: str
    recipe: str
    files: dict[str, PublishedFile] = {}
    access_instructions: str | None = None


def load_catalog() -> dict[str, PublicDataset]:
    content = read_yaml(Path(__file__).with_name("catalog.yaml"))
    return {name: PublicDataset(**fields) for name, fields in content.items()}


def download_dataset(
    name: str, dataset: PublicDataset, directory: Path, policy: RetryPolicy = DEFAULT_POLICY
) -> None:
    if dataset.access_instructions:
        raise UserError(f"{name} is distributed by permission only: {dataset.access_instructions}")

    def download_file(downloader: Downloader, file_name: str) -> str | None:
        """Return an error message, or None on success."""
        file, target = dataset.files[file_name], directory / file_name
        if target.exists():
            if (sha256 := compute_file_sha256(target)) == file.sha256:
                return None
            return f"{target}: SHA-256 is {sha256}, expected {file.sha256}: move or delete the file"
        try:
            temporary_path = downloader.download(
                file.url, target, file.sha256, MAX_DATASET_BYTES, report_progress
            )
        except DownloadError as error:
            return f"{file.url}: {error}: rerun this command, or copy the file to {target}"
        temporary_path.rename(target)
        return None

    def report_progress(previous_bytes: int, current_bytes: int) -> None:
        advance(current_bytes // _BYTES_PER_MEGABYTE - previous_bytes // _BYTES_PER_MEGABYTE)

    with track_progress(f"Downloading {name} (MB)", None) as advance:
        errors = sorted(
            filter(None, map_downloads(download_file, list(dataset.files), directory, policy))
        )
    if errors:
        raise UserError(errors[0])
