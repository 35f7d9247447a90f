"""Lists of allowed values for error messages."""

from collections.abc import Iterable
from itertools import islice

_MAX_LISTED_NAMES = 20


def format_names(names: Iterable[str]) -> str:
    """Join up to `_MAX_LISTED_NAMES` allowed values for an error message."""
    first_names = list(islice(names, _MAX_LISTED_NAMES + 1))
    suffix = " and more" if len(first_names) > _MAX_LISTED_NAMES else ""
    return (", ".join(first_names[:_MAX_LISTED_NAMES]) or "none") + suffix
