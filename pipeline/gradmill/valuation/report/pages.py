"""Fills in the pages that people read."""

from typing import Any

import pandas as pd
from jinja2 import Environment, PackageLoader

from gradmill.valuation.report.charts import curves_svg
from gradmill.valuation.report.findings import NEIGHBOR_SCORE, Findings
from gradmill.valuation.report.previews import shortened

_TITLES = {"loss": "Loss", "grad_norm": "Gradient norm", "self_influence": "Self-influence", "value": "Value"}
_FILTERS = {
    "shortened": shortened,
    "grouped": "{:,}".format,
    "percent": "{:.1%}".format,
    "tone": lambda number: "harm" if number < 0 else "help",
    "compact": lambda number: f"{number:,.0f}" if 100 <= abs(number) < 1e7 else f"{number:.3g}",
}


def render_scores(manifest: dict[str, Any], findings: Findings) -> bytes:
    titles = _TITLES | ({"loss": "Negative margin"} if findings.margin else {})
    return _filled("report.html", manifest=manifest, findings=findings, titles=titles, NEIGHBOR_SCORE=NEIGHBOR_SCORE)


def render_evaluation(manifest: dict[str, Any], curves: pd.DataFrame) -> bytes:
    tones = {manifest["settings"]["by"]: "help", "loss": "harm", "random": "plain"}
    whole = curves["selection"] == "all"  # every curve ends there
    points = pd.concat([curves[~whole], *(curves[whole].assign(selection=name) for name in tones)])
    means = points.pivot_table("query_loss", "share", "selection")[list(tones)]
    return _filled("evaluation.html", manifest=manifest, chart=curves_svg(points, tones), means=means)


def _filled(template: str, **names: Any) -> bytes:
    templates = Environment(loader=PackageLoader("gradmill.valuation.report", "."), autoescape=True)
    templates.filters.update(_FILTERS)
    text = templates.get_template(template).render(**names)
    return text.encode(errors="replace")  # JSON can carry lone surrogates, which UTF-8 cannot
