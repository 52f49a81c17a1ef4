"""The page `report.html`: no script, nothing to download, and every user's string escaped."""

from html import escape
from importlib.resources import files
from typing import Any

from gradmill.valuation.findings import Findings, Query, Row
from gradmill.valuation.previews import Picture, Previews, shortened

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_TITLES = {"loss": "Loss", "grad_norm": "Gradient norm", "self_influence": "Self-influence", "value": "Value"}
_OPEN_QUERIES = 4
_KEPT_SHOWN = 3


def render(manifest: dict[str, Any], findings: Findings) -> str:
    style = files("gradmill.valuation").joinpath("report.css").read_text()
    sections = [_heading(manifest, findings), _distributions(findings), _suspects(findings)]
    if findings.queries:
        sections += [_extremes(manifest, findings), _neighbors(manifest, findings)]
    sections += [_totals(column, *found) for column, found in findings.totals.items()]
    sections.append(_layers(findings.layers))
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>gradmill: data valuation</title><style>{style}</style></head>\n<body>\n"
        + "\n".join(sections)
        + "\n</body></html>\n"
    )


def _heading(manifest: dict[str, Any], findings: Findings) -> str:
    facts = [f"{manifest['rows']:,} training samples", f"method {manifest['method']}"]
    if manifest["queries"]:
        facts.insert(1, f"{manifest['queries']:,} queries")
    if manifest["damping"] is not None:
        facts.append(f"damping {manifest['damping']:g}")
    if len(manifest["checkpoints"]) > 1:
        facts.append(f"{len(manifest['checkpoints'])} checkpoints")
    notices = [manifest["approximation"], findings.train_previews.notice, findings.query_previews.notice]
    for key, role in (("rows_left_out", "training samples"), ("queries_left_out", "queries")):
        if manifest[key]:
            notices.append(f"Left out because they have no gradient: {manifest[key]:,} of the {role}.")
    warnings = "".join(f'<p class="notice">{_text(notice)}</p>' for notice in notices if notice)
    return f"<header><h1>Data valuation</h1><p>{' · '.join(facts)}</p>{warnings}</header>"


def _distributions(findings: Findings) -> str:
    titles = _TITLES | ({"loss": "Negative margin"} if findings.margin else {})
    charts = "".join(
        f"<div><h3>{titles[name]} <small>median {histogram.median:.3g}</small></h3>{histogram.svg(titles[name])}</div>"
        for name, histogram in findings.histograms.items()
    )
    reading = "Counts of training samples, on logarithmic axes. The far right is what the model fails to fit"
    reading += "; a value below zero does harm." if findings.queries else "."
    return _section("distributions", "Distributions", reading, f'<div class="charts">{charts}</div>')


def _suspects(findings: Findings) -> str:
    return _section(
        "label-errors",
        "Likeliest label errors",
        "Highest self-influence first: no other samples support these, so they are mislabelled or unusual.",
        _samples(findings.suspects, findings.train_previews, "self_influence"),
    )


def _extremes(manifest: dict[str, Any], findings: Findings) -> str:
    whose = "their best group of queries" if manifest["settings"]["query_group"] else "the queries"
    return _section(
        "extremes",
        "Most helpful and most harmful",
        f"Training on a sample with a positive value lowers the mean loss of {whose}; a negative value raises it.",
        "".join(
            f'<h3 class="{tone}">{title}</h3>{_samples(rows, findings.train_previews, "value")}'
            for tone, title, rows in (("help", "Helpful", findings.helpful), ("harm", "Harmful", findings.harmful))
        ),
    )


def _neighbors(manifest: dict[str, Any], findings: Findings) -> str:
    queries = [_query(query, findings) for query in findings.queries]
    body = "".join(queries[:_OPEN_QUERIES])
    if more := queries[_OPEN_QUERIES:]:
        body += f"<details><summary>{len(more)} more queries</summary>{''.join(more)}</details>"
    reading = "The training samples that lower and raise each query's loss the most, highest-loss queries first."
    if len(queries) < manifest["queries"]:
        reading += f" These are {len(queries)} of {manifest['queries']:,}; the table neighbors/ has them all."
    return _section("neighbors", "Each query's neighbours", reading, body)


def _query(query: Query, findings: Findings) -> str:
    previews = findings.train_previews
    return (
        f'<div class="query{_layout(query.helpful, previews)}">'
        f"<div><h3>Query</h3>{_samples([query.row], findings.query_previews, 'loss')}</div>"
        f'<div><h3 class="help">Helpful</h3>{_samples(query.helpful, previews, "")}</div>'
        f'<div><h3 class="harm">Harmful</h3>{_samples(query.harmful, previews, "")}</div></div>'
    )


def _totals(column: str, rows: list[Row], count: int) -> str:
    key = "value" if "value" in rows[0] else "self_influence"
    name, longest = _TITLES[key].lower(), max(abs(row[key]) for row in rows) or 1
    cells = [
        [
            "(none)" if row["group"] is None else _text(shortened(row["group"], 80)),
            f"{row['rows']:,}",
            _compact(row[key]),
            _compact(row[key] / row["rows"]),
            _meter(abs(row[key]) / longest, _tone(row[key]) if key == "value" else "bar"),
        ]
        for row in rows
    ]
    reading = f"The sum is the whole group's {name}, and the mean compares groups of unequal size."
    if count > len(rows):
        reading += f" These are the highest and the lowest of {count:,} groups; the table totals/ has them all."
    table = _table([_text(column), "samples", "sum", "mean", ""], cells)
    return _section(None, f"{_TITLES[key]} by {_text(column)}", reading, table)


def _layers(layers: dict[str, float]) -> str:
    title = "Share of the gradient in each layer"
    if not layers:
        reading = "A sketch mixes the layers. To see their shares, extract with output.extra=[param_norms]."
        return _section("layers", title, reading, "")
    total, largest = sum(layers.values()), max(layers.values())
    cells = [[_text(name), f"{square / total:.1%}", _meter(square / largest, "bar")] for name, square in layers.items()]
    reading = "Each layer's part of the summed squared gradient norms. Layers with a large share dominate dot products."
    return _section("layers", title, reading, _table(["layer", "share", ""], cells))


def _samples(rows: list[Row], previews: Previews, key: str) -> str:
    """`key` names the number to show for each; a neighbour's score is under the empty name, which no column has."""
    figures = []
    for row in rows:
        seen = previews.by_id.get(row["sample_id"])
        if isinstance(seen, Picture):
            body = f'<img src="{seen.uri}" alt="" class="{"pixels" if seen.tiny else "photo"}">'
        else:
            body = "" if seen is None else f'<blockquote dir="auto">{_text(seen)}</blockquote>'
        if key in ("value", ""):
            number = f'<b class="{_tone(row[key])}">{"+" * (row[key] > 0)}{_compact(row[key])}</b>'
        else:
            number = f"<b>{'loss ' * (key == 'loss')}{_compact(row[key])}</b>"
        details = [(name, row[name]) for name in previews.kept[:_KEPT_SHOWN]] + [("id", row["sample_id"])]
        if row["sample_id"] in previews.targets:
            details.insert(0, ("target", previews.targets[row["sample_id"]]))
        spans = "".join(f"<span>{_text(name)} {_text(shortened(str(cell), 60))}</span>" for name, cell in details)
        figures.append(f"<figure>{body}<figcaption>{number}{spans}</figcaption></figure>")
    return f'<div class="samples{_layout(rows, previews)}">{"".join(figures)}</div>'


def _layout(rows: list[Row], previews: Previews) -> str:
    return " texts" if any(isinstance(previews.by_id.get(row["sample_id"]), str) for row in rows) else ""


def _section(anchor: str | None, title: str, reading: str, body: str) -> str:
    opening = f'<section id="{anchor}">' if anchor else "<section>"
    return f"{opening}<h2>{title}</h2><p>{reading}</p>{body}</section>"


def _table(header: list[str], rows: list[list[str]]) -> str:
    lines = ["".join(f"<th>{cell}</th>" for cell in header), *("".join(f"<td>{c}</td>" for c in row) for row in rows)]
    return f"<table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>"


def _meter(share: float, tone: str) -> str:
    return f'<div class="meter {tone}" style="width:{share:.1%}"></div>'


def _tone(number: float) -> str:
    return "harm" if number < 0 else "help"


def _compact(number: float) -> str:
    return f"{number:,.0f}" if 100 <= abs(number) < 1e7 else f"{number:.3g}"


def _text(text: str) -> str:
    return escape(text.encode(errors="replace").decode())  # JSON can carry lone surrogates, which UTF-8 cannot
