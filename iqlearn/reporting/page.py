"""One self-contained HTML page."""

import base64
import io
from collections.abc import Sequence
from html import escape

from iqlearn.reporting.canvas import Figure
from iqlearn.reporting.summary import Summary

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c1c1c; max-width: 56rem; margin: 2rem auto;
       padding: 0 1rem; }
h2 { border-bottom: 2px solid #0072B2; margin-top: 2.5rem; }
table { border-collapse: collapse; font-size: 0.9rem; font-variant-numeric: tabular-nums; }
thead { border-bottom: 1px solid #555; }
tbody th { font-weight: normal; }
tbody tr:nth-child(even) { background: #f3f6f8; }
.iqlearn-summary { overflow-x: auto; }
.iqlearn-summary p, figcaption { font-size: 0.85rem; color: #555; margin: 0.3rem 0; }
figure { margin: 1.5rem 0; }
img { max-width: 100%; }
"""


class Page:
    """Every piece of text is escaped as it is added."""

    def __init__(self, title: str) -> None:
        self._title = escape(title)
        self._parts = [f"<h1>{self._title}</h1>"]

    def heading(self, text: str) -> None:
        self._parts.append(f"<h2>{escape(text)}</h2>")

    def text(self, *paragraphs: str) -> None:
        self._parts += [f"<p>{escape(each)}</p>" for each in paragraphs]

    def items(self, items: Sequence[str]) -> None:
        self._parts += ["<ul>", *(f"<li>{escape(each)}</li>" for each in items), "</ul>"]

    def summary(self, summary: Summary) -> None:
        self._parts.append(summary.as_html())

    def figure(self, figure: Figure, caption: str) -> None:
        import matplotlib.pyplot as plt

        image = io.BytesIO()
        figure.savefig(image, format="png", dpi=150, pil_kwargs={"compress_level": 3})
        plt.close(figure)
        source = "data:image/png;base64," + base64.b64encode(image.getvalue()).decode()
        self._parts.append(
            f'<figure><img src="{source}" width="{100 * figure.get_figwidth():.0f}" '
            f'alt="{escape(caption)}"><figcaption>{escape(caption)}</figcaption></figure>'
        )

    def render(self) -> str:
        head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        head += f"<title>{self._title}</title><style>{_STYLE}</style>"
        body = "\n".join(self._parts)
        return (
            f'<!DOCTYPE html>\n<html lang="en"><head>{head}</head><body>\n{body}\n</body></html>\n'
        )
