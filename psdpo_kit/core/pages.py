"""Write single-file HTML pages and their plots. Every template value is escaped."""

import base64
import io
import os
from pathlib import Path
from typing import Any
from urllib.parse import quote

from psdpo_kit.core import storage
from psdpo_kit.core.errors import require


def get_relative_url(target: Path, page: Path) -> str:
    """Return the relative URL by which a page refers to a file.

    Symlinks in the user's paths are not resolved, so the URL stays valid in a copied directory.
    """
    absolute = Path(os.path.abspath(target))
    # A browser normalises ".." lexically, but on disk it leads to the parent of a symlink's target.
    is_same = absolute.exists() and absolute.samefile(target)
    path = os.path.relpath(absolute if is_same else target.resolve(), page.parent)
    return quote(Path(path).as_posix())


def build_data_url(png: bytes) -> str:
    """Return a PNG as a data URL, so that the page needs no other file for it."""
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"


def check_page_path(page: Path) -> None:
    """Raise an error, before any work is done, if the page could not be written."""
    require(page.suffix == ".html" and not page.is_dir(), f"{page} must be an .html file.")
    storage.OutputLedger(page.parent / storage.LEDGER_NAME).check(page)


def write_page(page: Path, template: str, **values: Any) -> None:
    """Render a template, whose path is relative to the kit, and write the page."""
    import jinja2

    loader = jinja2.FileSystemLoader(Path(__file__).parent.parent)
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined
    )
    html = environment.get_template(template).render(values)
    storage.OutputLedger(page.parent / storage.LEDGER_NAME).write(page, html)
    print(f"Wrote {page}")


def create_figure(count: int, width: float = 4.6, height: float = 3.6) -> tuple[Any, Any]:
    """Return a figure with one row of `count` axes."""
    from matplotlib.figure import Figure

    figure = Figure((count * width, height), dpi=110, layout="constrained")
    axes = figure.subplots(1, count, squeeze=False)[0]
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(alpha=0.2)
    return figure, axes


def encode_png(figure: Any) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", metadata={"Software": None})
    return buffer.getvalue()
