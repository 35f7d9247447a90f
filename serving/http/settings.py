"""The server's configuration."""

from dataclasses import dataclass, field

from serving.runtime.providers import DeviceName


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    model: str | None
    device: DeviceName
    unknown: bool
    min_confidence: float | None
    process_count: int | None  # None selects by device
    watch: bool
    poll_interval_seconds: float
    host: str
    port: int
    api_key: str | None = field(repr=False)
    no_auth: bool
    allowed_hosts: tuple[str, ...]
    max_body_bytes: int
    max_pixels: int
    max_queued_images: int
    client_timeout_seconds: float
    access_log: bool
