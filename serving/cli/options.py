"""Options that several commands share."""

from typing import Annotated, Literal

import typer

ModelOption = Annotated[
    str | None,
    typer.Option(
        metavar="FILE|URI",
        help="An exported ONNX file, or models:/NAME@champion. [default: models/model.onnx]",
    ),
]
DeviceOption = Annotated[
    Literal["auto", "cpu", "cuda"],
    typer.Option(help="auto uses CUDA if it is usable; cuda never falls back to the CPU."),
]
InputPathsArgument = Annotated[
    list[str] | None,
    typer.Argument(help="Files and directories. With - or no argument, paths are read from stdin."),
]
CacheOption = Annotated[bool, typer.Option(help="Use the project's index of embeddings.")]
DetectorOption = Annotated[
    str | None,
    typer.Option(
        metavar="FILE|REF", help="A YuNet detector. [default: faces.detector, else YuNet]"
    ),
]
EmbedderOption = Annotated[
    str | None,
    typer.Option(metavar="FILE|REF", help="A face embedder. [default: faces.embedder, else SFace]"),
]
ThresholdOption = Annotated[
    float | None,
    typer.Option(
        min=0,
        max=1,
        help="Minimum cosine similarity of two faces of one person. [default: per embedder]",
    ),
]
UnknownOption = Annotated[
    bool, typer.Option(help="Report inputs below the model's similarity threshold as 'unknown'.")
]
MinConfidenceOption = Annotated[
    float | None,
    typer.Option(
        min=0,
        max=1,
        help="Report a lower confidence as 'unknown'. [default: the model's threshold, if any]",
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
