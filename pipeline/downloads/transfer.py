"""Resumable HTTP downloads with time and size limits and checksum verification."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Literal, NamedTuple

import httpx

from serving.common.files import compute_file_sha256, lock_exclusively
from serving.limits import DOWNLOAD_TIMEOUT_SECONDS, MIN_DOWNLOAD_BYTES_PER_SECOND

type FailureCategory = Literal["dead", "changed", "too large", "not an image"]
type ProgressCallback = Callable[[int, int], None]  # the previous and the current size in bytes

_MAX_CONNECTIONS = 16
_MAX_REDIRECTS = 10
_RETRYABLE_STATUSES = (408, 429, 500, 502, 503, 504)
# Some hosts, such as Wikimedia, reject requests without a descriptive User-Agent.
_HEADERS = {"User-Agent": "facecli (data get)", "Accept-Encoding": "identity"}


class RetryPolicy(NamedTuple):
    timeout_seconds: float = DOWNLOAD_TIMEOUT_SECONDS
    delays_seconds: tuple[float, ...] = (1.0, 3.0)


DEFAULT_POLICY = RetryPolicy()


class DownloadError(Exception):
    def __init__(
        self, category: FailureCategory, message: str, *, is_retryable: bool = False
    ) -> None:
        super().__init__(message)
        self.category, self.is_retryable = category, is_retryable


@dataclass(frozen=True)
class Downloader:
    client: httpx.Client
    policy: RetryPolicy

    def download(
        self,
        url: str,
        target: Path,
        sha256: str | None,
        max_bytes: int,
        on_progress: ProgressCallback = lambda _previous, _current: None,
    ) -> Path:
        """Return a complete, verified hidden file beside `target`, for the caller to rename."""
        partial_path = target.with_name(f".{target.name}.partial")
        delays = iter(self.policy.delays_seconds)
        max_received_bytes = _get_file_size(partial_path)
        while True:
            # Without a checksum, resuming could concatenate two different files undetected.
            offset = _get_file_size(partial_path) if sha256 else 0
            try:
                self._stream_to_file(url, partial_path, offset, max_bytes, on_progress)
                if sha256 and (actual_sha256 := compute_file_sha256(partial_path)) != sha256:
                    message = f"SHA-256 is {actual_sha256}, expected {sha256}"
                    raise DownloadError("changed", message, is_retryable=offset > 0)
                return partial_path
            except DownloadError as error:
                if error.category != "dead" or not sha256:
                    partial_path.unlink(missing_ok=True)
                if not error.is_retryable:
                    raise
                # Progress resets the retries, so an unreliable connection still completes.
                if (received_bytes := _get_file_size(partial_path)) > max_received_bytes:
                    max_received_bytes, delays = received_bytes, iter(self.policy.delays_seconds)
                if (delay := next(delays, None)) is None:
                    raise
                time.sleep(delay)

    def _stream_to_file(
        self, url: str, path: Path, offset: int, max_bytes: int, on_progress: ProgressCallback
    ) -> None:
        timeout_seconds = self.policy.timeout_seconds
        try:
            with closing(self._send_request(url, offset)) as response:
                status = response.status_code
                if offset and status == httpx.codes.REQUESTED_RANGE_NOT_SATISFIABLE:
                    return  # The file may be complete; the checksum decides.
                if status == httpx.codes.OK:
                    offset = 0
                elif not offset or status != httpx.codes.PARTIAL_CONTENT:
                    raise DownloadError(
                        "dead", f"HTTP {status}", is_retryable=status in _RETRYABLE_STATUSES
                    )
                _check_size(offset + int(response.headers.get("Content-Length", 0)), max_bytes)
                path.parent.mkdir(exist_ok=True)
                size, start_time = offset, time.monotonic()
                with path.open("ab" if offset else "wb") as file:
                    for chunk in response.iter_raw():
                        _check_size(size + len(chunk), max_bytes)
                        file.write(chunk)
                        file.flush()
                        on_progress(size, size := size + len(chunk))
                        _check_rate(size - offset, time.monotonic() - start_time - timeout_seconds)
        except httpx.TimeoutException as error:
            message = f"request timed out after {timeout_seconds:g} s"
            raise DownloadError(
                "dead", message, is_retryable=_get_file_size(path) > offset
            ) from error
        except (httpx.HTTPError, httpx.InvalidURL, ValueError, OverflowError) as error:
            was_interrupted = isinstance(error, httpx.ReadError | httpx.RemoteProtocolError)
            message = str(error) or type(error).__name__
            raise DownloadError("dead", message, is_retryable=was_interrupted) from error

    def _send_request(self, url: str, offset: int) -> httpx.Response:
        """Follow redirects here, because httpx would read each redirect's unbounded body."""
        if not url.lower().startswith(("http://", "https://")):
            raise DownloadError("dead", "unsupported URL scheme: expected http or https")
        request = self.client.build_request(
            "GET", url, headers={"Range": f"bytes={offset}-"} if offset else {}
        )
        for _ in range(_MAX_REDIRECTS):
            response = self.client.send(request, stream=True)
            if response.next_request is None:
                return response
            response.close()
            request = response.next_request
        raise DownloadError("dead", f"reached the limit of {_MAX_REDIRECTS} redirects")


def map_downloads[Item, Result](
    function: Callable[[Downloader, Item], Result],
    items: Sequence[Item],
    directory: Path,
    policy: RetryPolicy,
) -> Iterator[Result]:
    """Lock `directory` and yield results in completion order, so a slow host blocks no other."""
    directory.mkdir(parents=True, exist_ok=True)
    with (
        lock_exclusively(directory / ".download.lock", f"{directory}: locked by another download"),
        httpx.Client(headers=_HEADERS, timeout=policy.timeout_seconds) as client,
        # Its threads are daemons, so Ctrl-C does not wait for running transfers.
        ThreadPool(_MAX_CONNECTIONS) as pool,
    ):
        downloader = Downloader(client, policy)
        yield from pool.imap_unordered(lambda item: function(downloader, item), items)


def _check_size(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise DownloadError("too large", f"size exceeds the limit of {max_bytes >> 20} MiB")


def _check_rate(byte_count: int, seconds_after_grace_period: float) -> None:
    if byte_count < MIN_DOWNLOAD_BYTES_PER_SECOND * seconds_after_grace_period:
        message = f"transfer rate is below the minimum of {MIN_DOWNLOAD_BYTES_PER_SECOND:,} bytes/s"
        raise DownloadError("dead", message)


def _get_file_size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0
