"""A report as one self-contained HTML page. Everything in it that came from data is text."""

import base64
import dataclasses
import io
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2

from criticr_jax.data.locations import Location
from criticr_jax.data.storage import write_atomically
from criticr_jax.evaluation.tables import Table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

REPORT = "report.html"


@dataclasses.dataclass(frozen=True)
class Section:
    title: str
    text: str = ""
    table: Table | None = None
    image: bytes = b""
    """A PNG."""

    @classmethod
    def of(cls, table: Table, text: str = "", image: bytes = b"") -> "Section":
        return cls(table.title, text, table, image)


def write_page(
    path: Location,
    *,
    verdict: str,
    notes: Sequence[str],
    sections: Sequence[Section],
    provenance: Mapping[str, Any],
    viewer: bytes = b"",
) -> None:
    """`viewer` is the trajectories for the page's viewer, as gzipped JSON."""
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    templates = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    templates.filters["base64"] = lambda data: base64.b64encode(data).decode()
    page = templates.get_template("page.html.jinja").render(
        verdict=verdict,
        notes=notes,
        sections=sections,
        viewer=viewer,
        provenance=json.dumps(provenance, indent=2, ensure_ascii=False),
    )
    with write_atomically(path) as stream:
        stream.write(page.encode())


def as_png(figure: "Figure") -> bytes:
    figure.savefig(image := io.BytesIO(), format="png", dpi=130)
    return image.getvalue()
