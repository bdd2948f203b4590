"""Web pages that are one file each: they load nothing, and run no script."""

import base64
import io
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path
from string import Template
from typing import Any

from PIL import Image


def page(title: str, style: str, body: str) -> str:
    """`style` adds to the rules that all pages have. `body` is markup, and follows the title."""
    frame = Template(Path(__file__).with_name("frame.html").read_text("utf-8"))
    return frame.substitute(title=escape(title), style=style, body=body)


def data_url(image: Image.Image, kind: str = "png", **options: Any) -> str:
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def table(headers: Sequence[str], rows: Iterable[Sequence[str]], kind: str = "") -> str:
    """Cells are markup. A table that is too wide for a phone scrolls by itself."""
    head = "".join(f"<th>{header}" for header in headers)
    body = "\n".join("<tr>" + "".join(f"<td>{cell}" for cell in row) for row in rows)
    return f'<div class="scrolls"><table class="{kind}"><tr>{head}\n{body}</table></div>'
