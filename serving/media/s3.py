"""S3 objects, represented as paths: `parse_path` maps `s3://bucket/key` to `s3:/bucket/key`.

Credentials, the region and the endpoint come from the standard AWS variables and files. The client
is boto3, because Arrow's file system rejects keys that contain `//`.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from serving.errors import ImageError, UserError, format_error, require_extra
from serving.media.decoding import validate_file_size
from serving.media.discovery import IMAGE_SUFFIXES, ImageScanner, InputFile, is_ignored_name

_SCHEME = "s3://"
# Prefixed to the empty and "." segments that Path would drop. XML listings cannot contain it.
_SEGMENT_ESCAPE = "\uffff"
_MAX_CONNECTIONS = 64
_client_lock = threading.Lock()


def parse_path(text: str) -> Path:
    """Convert a local path or an S3 URI to a Path, preserving the key. `format_path` inverts it."""
    if not text.startswith(_SCHEME):
        return Path(text)
    segments = text.removeprefix(_SCHEME).removesuffix("/").split("/")
    bucket, *key_segments = segments
    return Path(
        "s3:", bucket, *(_SEGMENT_ESCAPE + s if s in ("", ".") else s for s in key_segments)
    )


def is_s3(path: Path) -> bool:
    return path.parts[:1] == ("s3:",)


def format_path(path: Path) -> str:
    """Return a local path or an S3 URI as text."""
    if not is_s3(path):
        return str(path)
    return _SCHEME + "/".join(part.removeprefix(_SEGMENT_ESCAPE) for part in path.parts[1:])


def list_images(path: Path, scanner: ImageScanner) -> Iterator[InputFile]:
    """Yield the object at `path`, or else the images under that prefix in directory order."""
    if path.suffix.lower() in IMAGE_SUFFIXES:  # A long list of keys then needs no requests.
        yield InputFile(path)
        return
    bucket, key = _split_path(path)
    prefix = f"{key}/" if len(path.parts) > 2 else ""
    with _use_client(path) as client:
        pages = client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
        keys = [entry["Key"] for page in pages for entry in page.get("Contents", ())]
        if key and not keys:
            listing = client.list_objects_v2(Bucket=bucket, Prefix=key, MaxKeys=1)
            if key not in (entry["Key"] for entry in listing.get("Contents", ())):
                raise UserError(f"{format_path(path)}: no such object or prefix")
            yield InputFile(path)
    for object_key in sorted(keys, key=lambda object_key: object_key.split("/")):
        object_path = parse_path(f"{_SCHEME}{bucket}/{object_key}")
        relative_parts = object_path.parts[len(path.parts) :]
        if object_key.endswith("/") or any(map(is_ignored_name, relative_parts)):
            continue
        if object_path.suffix.lower() in IMAGE_SUFFIXES:
            yield InputFile(object_path)
        else:
            scanner.count_skipped_file(object_path)


def read_object(path: Path) -> bytes:
    """Raise ImageError if only this object is affected, and UserError for others, as an outage."""
    bucket, key = _split_path(path)
    with _use_client(path) as client:
        try:
            response = client.get_object(Bucket=bucket, Key=key)
        except client.exceptions.NoSuchKey:
            raise ImageError("no such object") from None
        with response["Body"]:
            validate_file_size(response["ContentLength"])
            return response["Body"].read()


def check_bucket(path: Path) -> None:
    """Raise UserError unless `path` has a key and its bucket exists."""
    bucket, key = _split_path(path)
    if not key:
        raise UserError(
            f"{format_path(path)}: expected an object key, as in s3://bucket/predictions.parquet"
        )
    with _use_client(path) as client:
        client.head_bucket(Bucket=bucket)


def upload_file(source: Path, path: Path) -> None:
    """Upload `source` to `path`. The object becomes visible only when it is complete."""
    with _use_client(path) as client, source.open("rb") as file:
        client.upload_fileobj(file, *_split_path(path))


def _split_path(path: Path) -> tuple[str, str]:
    bucket, _, key = format_path(path).removeprefix(_SCHEME).partition("/")
    if not bucket:
        raise UserError(f"{format_path(path)}: expected a bucket name, as in s3://bucket/prefix")
    return bucket, key


@contextmanager
def _use_client(path: Path) -> Iterator[Any]:
    """Yield the shared client, and convert its errors to a UserError that names `path`."""
    with require_extra("ray"):
        from botocore.exceptions import BotoCoreError, ClientError
    try:
        with _client_lock:  # A client is thread-safe, but its creation is not.
            client = _create_client()
        yield client
    except (BotoCoreError, ClientError, ValueError) as error:
        code = error.response["Error"].get("Code") if isinstance(error, ClientError) else None
        reason = "no such bucket" if code in ("404", "NoSuchBucket") else format_error(error)
        raise UserError(f"{format_path(path)}: {reason}") from error


@cache
def _create_client() -> Any:
    with require_extra("ray"):
        import boto3
        from botocore.config import Config
    config = Config(
        max_pool_connections=_MAX_CONNECTIONS,
        # Some S3-compatible providers reject the checksum trailers that boto3 sends by default.
        request_checksum_calculation="when_required",
    )
    return boto3.Session(region_name=os.environ.get("AWS_REGION")).client("s3", config=config)
