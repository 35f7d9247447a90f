"""Rendering of the HTML templates, with charts and images embedded as data URLs."""

import base64
import io
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure
from PIL import Image


def render_template(name: str, **context: Any) -> str:
    environment = Environment(
        loader=PackageLoader("pipeline.reports"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "percent": lambda fraction: "n/a" if fraction is None else f"{fraction:.1%}",
        "number": lambda value: "n/a" if value is None else f"{value:,.0f}",
        "decimal": lambda value: "n/a" if value is None else f"{value:.3f}",
        "svg_url": _encode_svg_url,
        "jpeg_url": _encode_jpeg_url,
    }
    return environment.get_template(name).render(context)


def _encode_svg_url(figure: Figure) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return _encode_data_url("image/svg+xml", buffer.getvalue())


def _encode_jpeg_url(image: Image.Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=85, subsampling=0)
    return _encode_data_url("image/jpeg", buffer.getvalue())


def _encode_data_url(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
