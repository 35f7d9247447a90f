"""Leases that detect killed work: a lease file whose lock is free has lost its process."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from filelock import FileLock, Timeout

from serving.common.project import Project

_DIRECTORY, _SUFFIX = "claims", ".claim"


@contextmanager
def hold_lease(project: Project, kind: str, name: str) -> Iterator[None]:
    """Hold a non-exclusive lease on `name`. After an exception it remains, as an expired lease."""
    path = project.get_state_directory(_DIRECTORY) / f"{kind}.{name}.{uuid.uuid4().hex}{_SUFFIX}"
    with FileLock(path.with_suffix(".lock")):
        path.touch()
        yield
        path.unlink(missing_ok=True)
    path.with_suffix(".lock").unlink(missing_ok=True)


def find_expired_leases(project: Project, kind: str) -> Iterator[str]:
    """Yield the name of each expired lease, and delete the lease when the caller resumes."""
    for path in project.get_state_directory(_DIRECTORY).glob(f"{kind}.*{_SUFFIX}"):
        with suppress(Timeout):
            with FileLock(path.with_suffix(".lock"), blocking=False):
                if path.exists():
                    yield path.name.split(".")[1]
                    path.unlink()
            path.with_suffix(".lock").unlink(missing_ok=True)
