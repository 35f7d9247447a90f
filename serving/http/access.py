"""Access control: the bind address, the Host header, cross-site requests and the API key."""

import hmac
import ipaddress
import re
import socket
from collections.abc import Sequence

from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from serving.errors import UserError
from serving.http.responses import create_error_response
from serving.http.settings import ServerSettings

_LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")
_PORT_SUFFIX = re.compile(rb":\d*\Z")
_IP_ADDRESS = re.compile(rb"\d+(\.\d+){3}|[0-9a-f]*:[0-9a-f:.]+")
# Health checks and static files. They expose no model data, and browsers load them without a key.
_PUBLIC_PATHS = re.compile(
    r"/(healthz|v2/health/(live|ready)|docs|openapi\.json|(page|docs-files)/[^/]+)?"
)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def check_bind_address(settings: ServerSettings) -> None:
    """Reject a non-loopback `host` unless `api_key` or `no_auth` is set."""
    if settings.host.count(":") == 1 or "[" in settings.host:  # IPv6 has at least two colons.
        raise UserError(
            f"--host {settings.host}: expected an address without a port or brackets: "
            "pass the port as --port"
        )
    if not (is_loopback(settings.host) or settings.api_key or settings.no_auth):
        raise UserError(
            f"--host {settings.host} is not a loopback address and requires authentication: "
            "set FACECLI_API_KEY, or pass --no-auth if a proxy or firewall controls access"
        )


def open_listener(host: str, port: int, option_names: str = "--host or --port") -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        reason = error.strerror or error
        raise UserError(
            f"cannot listen on {host} port {port}: {reason}: change {option_names}"
        ) from error
    # A response takes two writes, and Nagle's algorithm would delay the second.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


class AccessControlMiddleware:
    """Rejects a request before any of its body is read."""

    def __init__(
        self, app: ASGIApp, host: str, allowed_hosts: Sequence[str] = (), api_key: str | None = None
    ) -> None:
        self._app = app
        self._api_key = api_key.encode() if api_key else None
        # Validating the Host header prevents DNS rebinding. On a non-loopback address, the valid
        # names are known only if `allowed_hosts` lists them.
        self._validates_host = is_loopback(host) or bool(allowed_hosts)
        names = (*_LOOPBACK_NAMES, host, *allowed_hosts)
        self._allowed_hosts = {_strip_port(name.lower().encode()) for name in names}
        # Health checks and Prometheus connect by IP address, which cannot be rebound.
        self._allows_ip_addresses = not is_loopback(host)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self._check_request(scope) or self._app)(scope, receive, send)

    def _check_request(self, scope: Scope) -> Response | None:
        """Return the error response, or None if the request is allowed."""
        headers = dict(scope["headers"])
        host = headers.get(b"host", b"").lower()
        if self._validates_host and not self._is_allowed_host(_strip_port(host)):
            message = f"Host header {host.decode('latin-1')!r} is not allowed: see --allow-host"
            return create_error_response(400, message)
        if scope["method"] == "POST" and _is_cross_site(headers, host):
            return create_error_response(403, "cross-site POST rejected: expected the same origin")
        if self._api_key and not _PUBLIC_PATHS.fullmatch(scope["path"]):
            scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
            if scheme.lower() != b"bearer" or not hmac.compare_digest(token.strip(), self._api_key):
                message = "missing or invalid API key: expected 'Authorization: Bearer KEY'"
                return create_error_response(401, message, {"WWW-Authenticate": "Bearer"})
        return None

    def _is_allowed_host(self, host: bytes) -> bool:
        return host in self._allowed_hosts or (
            self._allows_ip_addresses and bool(_IP_ADDRESS.fullmatch(host))
        )


def _strip_port(host: bytes) -> bytes:
    is_bare_ipv6 = host.count(b":") > 1 and not host.startswith(b"[")
    return host if is_bare_ipv6 else _PORT_SUFFIX.sub(b"", host).strip(b"[]")


def _is_cross_site(headers: dict[bytes, bytes], host: bytes) -> bool:
    # Sec-Fetch-Site stays correct behind a proxy that rewrites Host, but browsers send it only to
    # HTTPS and loopback origins.
    if fetch_site := headers.get(b"sec-fetch-site"):
        return fetch_site not in (b"same-origin", b"none")
    return b"origin" in headers and headers[b"origin"].lower().partition(b"://")[2] != host
