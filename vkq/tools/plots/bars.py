"""Bar charts of measurements."""

from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path

from vkq.errors import InputError
from vkq.files import atomic_write

_FORMATS = (".png", ".svg", ".pdf")


def check_plot(path: Path) -> None:
    """Refuses a plot that cannot be drawn, before the measurements take their time."""
    if path.suffix.lower() not in _FORMATS:
        raise InputError(f"cannot draw {path}: end its name with one of {', '.join(_FORMATS)}")
    if not path.parent.is_dir():
        raise InputError(f"cannot draw {path}: there is no folder {path.parent}")
    if find_spec("matplotlib") is None:
        raise InputError("plots need matplotlib: pip install matplotlib")


def plot_bars(path: Path, values: Mapping[tuple[str, str], float], title: str, unit: str) -> None:
    """A panel for each case, with a bar for each series. `values` is by (case, series)."""
    from matplotlib.figure import Figure

    cases = list(dict.fromkeys(case for case, _ in values))
    series = list(dict.fromkeys(name.split()[0] for _, name in values))  # a color for each
    height = 0.8 + 0.42 * len(cases) + 0.24 * len(values)
    figure = Figure(figsize=(8, height), layout="constrained")
    figure.suptitle(f"{title}: {unit}")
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
        axes.set_xticks([])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    try:
        with atomic_write(path) as file:
            figure.savefig(file, format=path.suffix[1:].lower(), dpi=100)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
