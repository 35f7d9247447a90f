"""The `serve` command."""

from typing import Annotated

import typer

from serving import limits
from serving.cli.options import DeviceOption, MinConfidenceOption, ModelOption, UnknownOption


def serve(
    model: ModelOption = None,
    host: Annotated[
        str, typer.Option(help="Bind address. A non-loopback one needs an API key or --no-auth.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 selects an unused port.")] = 8000,
    device: DeviceOption = "auto",
    unknown: UnknownOption = True,
    min_confidence: MinConfidenceOption = None,
    workers: Annotated[
        int | None,
        typer.Option(min=1, help="HTTP processes. [default: 1, or one per two cores on a GPU]"),
    ] = None,
    watch: Annotated[
        bool,
        typer.Option(
            "--watch", help="Reload the model file on change. Aliases are always watched."
        ),
    ] = False,
    poll: Annotated[
        float, typer.Option(metavar="SECONDS", min=0.05, help="Interval between model checks.")
    ] = 2.0,
    api_key: Annotated[
        str | None,
        typer.Option(
            metavar="KEY",
            envvar="FACECLI_API_KEY",
            help="Required bearer token. The environment variable hides it from `ps`.",
        ),
    ] = None,
    no_auth: Annotated[
        bool, typer.Option("--no-auth", help="Allow a non-loopback address without an API key.")
    ] = False,
    allow_host: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Additional allowed Host header value. Repeatable."),
    ] = None,
    max_body_mib: Annotated[
        int, typer.Option(min=1, help="Maximum request body size.")
    ] = limits.MAX_BODY_MIB,
    max_megapixels: Annotated[
        int, typer.Option(min=1, max=limits.MAX_PIXELS // 10**6, help="Maximum image size.")
    ] = limits.MAX_UPLOAD_MEGAPIXELS,
    max_queue: Annotated[
        int, typer.Option(min=1, help="Maximum number of pending images; further requests get 503.")
    ] = limits.MAX_QUEUED_IMAGES,
    client_timeout: Annotated[
        float, typer.Option(metavar="SECONDS", min=0.1, help="Client inactivity timeout.")
    ] = limits.CLIENT_TIMEOUT_SECONDS,
    access_log: Annotated[bool, typer.Option(help="Log each request.")] = True,
) -> None:
    """Serve predictions over HTTP, with an upload page at /."""
    from serving.common.project import Project
    from serving.http.server import run_server
    from serving.http.settings import ServerSettings

    run_server(
        Project.find(),
        ServerSettings(
            model=model,
            device=device,
            unknown=unknown,
            min_confidence=min_confidence,
            process_count=workers,
            watch=watch,
            poll_interval_seconds=poll,
            host=host,
            port=port,
            api_key=api_key and api_key.strip(),  # Secret files often end with a newline.
            no_auth=no_auth,
            allowed_hosts=tuple(allow_host or ()),
            max_body_bytes=max_body_mib << 20,
            max_pixels=max_megapixels * 10**6,
            max_queued_images=max_queue,
            client_timeout_seconds=client_timeout,
            access_log=access_log,
        ),
    )
