"""Directory and file names that are valid on Linux, macOS and Windows."""

import os
import re

from serving.common.files import compute_cache_key

# Keyed by status. No label collides, because `to_directory_name` escapes a leading underscore.
UNLABELED_DIRECTORIES = {"unknown": "_unknown", "no_face": "_no_face"}

_UNSAFE_CHARACTER = re.compile(
    r'[\x00-\x1f\x7f%/\\:*?"<>|]|^[._ ]|[. ]$|^(?=(?:con|prn|aux|nul|com\d|lpt\d)(?:\.|$)).',
    re.IGNORECASE,
)


def to_directory_name(label: str) -> str:
    """Percent-encode characters that would make `label` a path, a hidden name or a device name."""
    escaped_label = _UNSAFE_CHARACTER.sub(lambda match: f"%{ord(match[0]):02X}", label)
    return truncate_name(escaped_label or "%")


def truncate_name(name: str, max_bytes: int = 180) -> str:
    """Truncate `name` to `max_bytes`, ending it with a hash so that distinct names stay distinct.

    The default leaves room for a disambiguating hash and a suffix within the usual 255 bytes.
    """
    encoded_name = os.fsencode(name)
    if len(encoded_name) <= max_bytes:
        return name
    return f"{encoded_name[: max_bytes - 9].decode(errors='ignore')}-{compute_cache_key(name)[:8]}"
