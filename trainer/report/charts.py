"""Line charts, laid out in percentages so that the page can stretch them to any width without a script."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

Series = Sequence[tuple[int, float]]
FINE, SMOOTH = 300, 40  # points on a line, however long the run


@dataclass(frozen=True)
class Line:
    name: str
    points: list[tuple[float, float]]
    behind: list[tuple[float, float]]
    """For a smoothed line, the detail that it hides."""
    last: str


@dataclass(frozen=True)
class Chart:
    title: str
    note: str
    lines: list[Line]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def chart(
    title: str, note: str, series: Mapping[str, Series], last_step: int, *, noisy: bool = False, reach: float = 0.0
) -> Chart | None:
    """`reach` is the least span of the y axis, where a small change should look small."""
    arrays = {name: np.array(points, dtype=float) for name, points in series.items() if points}
    if not arrays:
        return None
    fine = {name: _averaged(points, FINE) for name, points in arrays.items()}
    values = np.concatenate([points[:, 1] for points in fine.values()])
    # One spike, such as the step that compiles, must not flatten all the rest.
    top = min(values.max(), 1.5 * abs(np.quantile(values, 0.97))) if noisy else values.max()
    levels = _ticks(float(values.min()), float(max(top, values.min() + reach)), 3)

    def height(value: float) -> float:
        return round(100 * (1 - (min(value, levels[-1]) - levels[0]) / (levels[-1] - levels[0])), 2)

    def placed(points: np.ndarray) -> list[tuple[float, float]]:
        return [(round(100 * step / last_step, 2), height(value)) for step, value in points.tolist()]

    lines = []
    for name, points in arrays.items():
        smoothed = noisy and len(points) > 2 * SMOOTH
        shown = _averaged(points, SMOOTH) if smoothed else fine[name]
        lines.append(Line(name, placed(shown), placed(fine[name]) if smoothed else [], f"{shown[-1, 1]:.3g}"))
    steps = [int(step) for step in _ticks(0, last_step, 4) if step <= last_step and step == int(step)]
    x_ticks = [(round(100 * step / last_step, 2), f"{step:,}") for step in steps]
    return Chart(title, note, lines, x_ticks, [(height(level), f"{level:.4g}") for level in levels])


def _averaged(points: np.ndarray, count: int) -> np.ndarray:
    if len(points) <= count:
        return points
    edges = np.linspace(0, len(points), count + 1).astype(int)
    return np.add.reduceat(points, edges[:-1]) / np.diff(edges)[:, None]


def _ticks(low: float, high: float, count: int) -> list[float]:
    """About `count` round intervals that cover the range."""
    if high - low <= 1e-3 * abs(low):  # as good as constant: show it against zero
        low, high = min(0, 2 * low), max(0, 2 * low) if low else 1
    least = max((high - low) / (count + 1), 1e-30)
    power = 10 ** math.floor(math.log10(least))
    spacing = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least * (1 - 1e-9))
    first, last = math.floor(low / spacing + 1e-9), math.ceil(high / spacing - 1e-9)
    return [index * spacing for index in range(first, max(last, first + 1) + 1)]
