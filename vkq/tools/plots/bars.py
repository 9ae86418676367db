"""Bar charts of measurements."""

from collections.abc import Mapping
from pathlib import Path

from vkq.tools.plots.saving import save_figure


def plot_bars(path: Path, values: Mapping[tuple[str, str], float], title: str, unit: str) -> None:
    """A panel for each case, with a bar for each series. `values` is by (case, series)."""
    from matplotlib.figure import Figure

    cases = list(dict.fromkeys(case for case, _ in values))
    series = list(dict.fromkeys(name.split()[0] for _, name in values))  # a color for each
    height = 1 + 0.65 * len(cases) + 0.24 * len(values)
    figure = Figure(figsize=(8, height), layout="constrained")
    figure.suptitle(title)
    rows = [[name for owner, name in values if owner == case] for case in cases]
    panels = figure.subplots(len(cases), squeeze=False, height_ratios=list(map(len, rows)))
    for axes, case, names in zip(panels[:, 0], cases, rows, strict=True):
        colors = [f"C{series.index(name.split()[0])}" for name in names]
        bars = axes.barh(names, [values[case, name] for name in names], color=colors)
        axes.bar_label(
            bars,
            fmt=lambda value: f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}",
            padding=3,
        )
        axes.set_title(case, loc="left", fontsize=10)
        axes.invert_yaxis()
        axes.margins(x=0.12)
        axes.spines[["top", "right"]].set_visible(False)
    panels[-1, 0].set_xlabel(unit)
    save_figure(figure, path)
