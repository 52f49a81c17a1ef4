"""Fills in the page `report.html`."""

from typing import Any

from jinja2 import Environment, PackageLoader

from gradmill.valuation.findings import NEIGHBOR_SCORE, Findings
from gradmill.valuation.previews import shortened

_TITLES = {"loss": "Loss", "grad_norm": "Gradient norm", "self_influence": "Self-influence", "value": "Value"}
_FILTERS = {
    "shortened": shortened,
    "grouped": "{:,}".format,
    "percent": "{:.1%}".format,
    "tone": lambda number: "harm" if number < 0 else "help",
    "compact": lambda number: f"{number:,.0f}" if 100 <= abs(number) < 1e7 else f"{number:.3g}",
}


def render(manifest: dict[str, Any], findings: Findings) -> bytes:
    templates = Environment(loader=PackageLoader("gradmill.valuation", "."), autoescape=True)
    templates.filters.update(_FILTERS)
    titles = _TITLES | ({"loss": "Negative margin"} if findings.margin else {})
    page = templates.get_template("report.html")
    text = page.render(manifest=manifest, findings=findings, titles=titles, NEIGHBOR_SCORE=NEIGHBOR_SCORE)
    return text.encode(errors="replace")  # JSON can carry lone surrogates, which UTF-8 cannot
