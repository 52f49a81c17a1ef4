"""Histograms that are filled a batch at a time, and curves, drawn as inline SVG."""

import math

import numpy as np
import pandas as pd

BINS = 48
_WIDTH, _HEIGHT = 240, 84
_MOST_DECADES = 8


class Histogram:
    """Gradients span orders of magnitude, so the axis is logarithmic; on both sides of zero if numbers are signed."""

    def __init__(self, low: float, high: float, sample: np.ndarray) -> None:
        """`low` and `high` bound the numbers to come, and `sample` is a few of them."""
        sizes = np.abs(sample[sample != 0]) if sample.any() else np.array([max(high, -low) or 1.0])
        self.signed = low < 0
        self.median = float(np.median(sample))
        floor = max(high, -low) / 10**_MOST_DECADES
        # Where the axis starts; or, if it is signed, where it turns from linear to logarithmic.
        self.knee = max(float(np.quantile(sizes, 0.25 if self.signed else 0.005)), floor)
        self.left, self.right = (float(self._place(np.array(end))) for end in (low, high))
        if self.right - self.left < 1:  # then it is widened, so that a power of ten falls on it
            self.left, self.right = (self.left - 1 if self.signed else self.left), self.right + 1
        self.counts = np.zeros(BINS, dtype=np.int64)

    def add(self, numbers: np.ndarray) -> None:
        bins = (self._fraction(numbers) * BINS).astype(int).clip(0, BINS - 1)
        self.counts += np.bincount(bins, minlength=BINS)

    def svg(self, label: str) -> str:
        step = _WIDTH / BINS
        zero = self._fraction(np.array(0.0)) * BINS if self.signed else -1
        marks = []
        for index, count in enumerate(self.counts):
            if count:
                height = max(1.5, _HEIGHT * count / self.counts.max())  # a lone outlier stays visible
                marks.append(
                    f'<rect class="{"harm" if index + 0.5 < zero else "help" if self.signed else "bar"}" '
                    f'x="{index * step:.1f}" y="{_HEIGHT - height:.1f}" width="{step - 1:.1f}" height="{height:.1f}">'
                    f"<title>{count:,} samples</title></rect>"
                )
        for number, x in self._ticks():
            marks.append(f'<path d="M{x:.1f} {_HEIGHT}v4"/><text x="{x:.1f}" y="{_HEIGHT + 15}">{number:g}</text>')
        return (
            f'<svg role="img" aria-label="{label}" viewBox="-14 0 {_WIDTH + 28} {_HEIGHT + 19}">'
            f'<path d="M0 {_HEIGHT}h{_WIDTH}"/>{"".join(marks)}</svg>'
        )

    def _place(self, numbers: np.ndarray) -> np.ndarray:
        if self.signed:
            return np.arcsinh(numbers / self.knee) / math.log(10)
        return np.log10(np.maximum(numbers / self.knee, 1))

    def _fraction(self, numbers: np.ndarray) -> np.ndarray:
        return (self._place(numbers) - self.left) / (self.right - self.left)

    def _ticks(self) -> list[tuple[float, float]]:
        """Round numbers that have room for their labels, with their places."""
        first = math.ceil(math.log10(self.knee))
        powers = [10.0**exponent for exponent in range(first + _MOST_DECADES, first - 1, -1)]
        numbers = [0.0, *powers, *(-power for power in powers)] if self.signed else powers
        ticks: list[tuple[float, float]] = []
        for number in numbers:
            x = float(self._fraction(np.array(number))) * _WIDTH
            if 0 <= x <= _WIDTH and all(abs(x - other) >= 36 for _, other in ticks):
                ticks.append((number, x))
        return ticks


def curves_svg(points: pd.DataFrame, tones: dict[str, str]) -> str:
    """`query_loss` against `share`, with a line for each `selection`. `tones` gives each one's CSS class."""
    width, height = 420, 200
    least_share, low, high = points["share"].min(), points["query_loss"].min(), points["query_loss"].max()

    def x(share: float) -> str:
        return f"{width * (share - least_share) / (1 - least_share or 1):.1f}"

    def y(loss: float) -> str:
        return f"{(height - 8) * (high - loss) / (high - low or 1):.1f}"

    marks = [f'<path fill="none" d="M-8 0V{height}H{width}"/>']
    marks += [f'<text x="{x(share)}" y="{height + 14}">{share:.0%}</text>' for share in points["share"].unique()]
    marks += [f'<text x="-30" y="{y(loss)}" dy="3">{loss:.3g}</text>' for loss in np.linspace(low, high, 5)]
    for selection, tone in tones.items():
        own = points[points["selection"] == selection]
        line = " ".join(f"{x(share)},{y(loss)}" for share, loss in own.groupby("share")["query_loss"].mean().items())
        dots = "".join(f'<circle cx="{x(row.share)}" cy="{y(row.query_loss)}" r="2"/>' for row in own.itertuples())
        marks.append(f'<g class="{tone}"><polyline points="{line}"/>{dots}</g>')
    box = f"-52 -10 {width + 72} {height + 32}"
    return (
        f'<svg class="curves" role="img" aria-label="Query loss by share kept" viewBox="{box}">{"".join(marks)}</svg>'
    )
