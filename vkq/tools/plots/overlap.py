"""The figures of `vkq bench overlap`, at the width of a two-column page."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator, FuncFormatter, NullLocator

from vkq.tools.benchmarks.comparison import Result
from vkq.tools.plots.saving import save_figure

_WIDTH = 7.2  # inches
_DPI = 300
_STYLE: dict[Any, Any] = {
    "font.size": 8,
    "axes.titlesize": 9,
    "axes.titlelocation": "left",
    "legend.fancybox": False,
    "legend.labelspacing": 0.2,
}
_MARKERS = "osD^vP"  # the lines stay apart in grey print
_COLORS = "#0072b2", "#d55e00", "#009e73", "#cc79a7"  # Okabe and Ito's, for color-blind readers


def plot_layers(
    path: Path,
    layers: Mapping[tuple[int, int], Result],
    pairs: Mapping[tuple[str, str], Result],
    pair_size: int,
    title: str,
) -> None:
    """Speed-up against depth and size, and for pairs of modes. `layers` is by (size, depth)."""
    with rc_context(_STYLE):
        figure = Figure(figsize=(_WIDTH, 5.6), layout="constrained")
        panels = figure.subplot_mosaic("ab;cc", height_ratios=[3, 2])
        by_depth, by_size, by_pair = (panels[name] for name in "abc")
        _draw_lines(by_depth, layers, "N")
        by_depth.set(title="(a) Against depth", xlabel="Depth: layers between barriers")
        _draw_lines(by_size, {(d, n): result for (n, d), result in layers.items()}, "Depth")
        by_size.set(title="(b) Against size", xlabel="N, of the N×N layers")
        _draw_pairs(by_pair, pairs)
        by_pair.set(title=f"(c) Pairs of modes, N = {pair_size:,}", xlabel="First layer")
        _finish(figure, path, title, [*layers.values(), *pairs.values()])


def plot_schedules(path: Path, works: Mapping[str, Sequence[Result]], title: str) -> None:
    """A row for each schedule of each piece of work. The serial order comes first in each."""
    with rc_context(_STYLE):
        rows = sum(map(len, works.values()))
        figure = Figure(figsize=(_WIDTH, 1.5 + 0.16 * rows), layout="constrained")
        axes = figure.subplots()
        labels: list[str] = []
        shown: list[Result] = []
        for work, (_, *results) in works.items():
            if labels:
                axes.axhline(len(labels) - 0.5, color="0.6", linewidth=0.5)
            places = range(len(labels) + 1, len(labels) + 1 + len(results))
            _draw_points(axes, places, results, _COLORS[0], "o", along="x")
            labels += [work, *(result.arrangement for result in results)]
            shown += results
        axes.set_yticks(range(rows), labels)
        axes.set_ylim(rows - 0.5, -0.5)
        axes.tick_params(axis="y", length=0)
        for label in axes.get_yticklabels():
            label.set_fontweight("bold" if label.get_text() in works else "normal")
        _speed_up_axis(axes, shown, along="x")
        _finish(figure, path, title, shown)


def _draw_lines(axes: Axes, results: Mapping[tuple[int, int], Result], legend: str) -> None:
    """`results` is by (line, x)."""
    lines, xs = (sorted({key[part] for key in results}) for part in (0, 1))
    for index, line in enumerate(lines):
        color = colormaps["viridis"](0.85 * index / max(len(lines) - 1, 1))
        marker, points = _MARKERS[index % len(_MARKERS)], [results[line, x] for x in xs]
        axes.plot(xs, [point.speed_up for point in points], color=color, linewidth=1)
        _draw_points(axes, xs, points, color, marker, label=f"{line:,}")
    axes.set_xscale("log", base=2)
    axes.set_xticks(xs, [f"{x:,}" for x in xs])
    axes.xaxis.set_minor_locator(NullLocator())
    _speed_up_axis(axes, list(results.values()))
    axes.legend(title=legend)


def _draw_pairs(axes: Axes, pairs: Mapping[tuple[str, str], Result]) -> None:
    modes = list(dict.fromkeys(first for first, _ in pairs))
    for index, second in enumerate(modes):
        xs = np.arange(len(modes)) + 0.14 * (index - (len(modes) - 1) / 2)
        results = [pairs[first, second] for first in modes]
        _draw_points(axes, list(xs), results, _COLORS[index], _MARKERS[index], label=second)
    axes.set_xticks(range(len(modes)), modes)
    axes.set_xlim(-0.5, len(modes) + 0.2)  # with room for the legend
    _speed_up_axis(axes, list(pairs.values()))
    axes.legend(title="Second layer", loc="upper right")


def _draw_points(
    axes: Axes,
    places: Sequence[float],
    results: Sequence[Result],
    color: Any,
    marker: str,
    along: str = "y",
    label: str | None = None,
) -> None:
    """Each speed-up along that axis, with its quartiles. A noisy one is hollow."""
    style: dict[str, Any] = {"color": color, "markersize": 4, "linewidth": 1}
    axes.plot([], [], marker, label=label, **style)
    for place, result in zip(places, results, strict=True):
        bar: list[Any] = [[place, place], result.speed_up_quartiles]
        point = [place, result.speed_up]
        if along == "x":
            bar, point = bar[::-1], point[::-1]
        axes.plot(*bar, marker="|" if along == "x" else "_", **style)
        axes.plot(*point, marker, markerfacecolor="white" if result.noisy else color, **style)


def _speed_up_axis(axes: Axes, results: Sequence[Result], along: str = "y") -> None:
    """A logarithmic axis with a line at 1, and the same ticks as overlap on the far side."""
    values = [1, *(v for result in results for v in (result.speed_up, *result.speed_up_quartiles))]
    margin = max((max(values) / min(values)) ** 0.06, 1.02)
    least, most = min(values) / margin, max(values) * margin
    axes.set(**{f"{along}scale": "log", f"{along}lim": (least, most)})
    (axes.axvline if along == "x" else axes.axhline)(1, color="black", linestyle="--", lw=0.8)
    axes.grid(axis="x" if along == "x" else "y", color="0.9", linewidth=0.5)
    far = axes.secondary_xaxis("top") if along == "x" else axes.secondary_yaxis("right")
    for side, name, form in (
        (axes, "Speed-up over serial", lambda value, _: f"{value:g}×"),
        (far, "Overlap", lambda value, _: f"{1 - 1 / value:.0%}"),
    ):
        axis = side.xaxis if along == "x" else side.yaxis
        axis.set_major_locator(FixedLocator(_ticks(least, most)))
        axis.set_minor_locator(NullLocator())
        axis.set_major_formatter(FuncFormatter(form))
        axis.set_label_text(name)


def _ticks(least: float, most: float) -> list[float]:
    """Round speed-ups, 1 among them: as fine a series as has at most eight in this range."""
    decades = 10.0 ** np.arange(-4, 5)
    series = [np.arange(1, 3 * parts + 1) / parts for parts in (50, 20, 10, 4) if most < 3]
    series += [np.outer(decades, steps).ravel() for steps in ([1, 1.5, 2, 3, 5, 7], [1, 2, 5], [1])]
    within = [one[(least <= one) & (one <= most)].tolist() for one in series]
    return next((ticks for ticks in within if len(ticks) <= 8), within[-1])


def _finish(figure: Figure, path: Path, title: str, results: Sequence[Result]) -> None:
    caption = "Points are medians, and bars are interquartile ranges. The dashed line is 1×."
    if any(result.noisy for result in results):
        caption += " Noise swamps the hollow points."
    figure.suptitle(title, fontsize=9, parse_math=False, wrap=True)
    figure.supxlabel(caption, fontsize=7)
    save_figure(figure, path, _DPI)
