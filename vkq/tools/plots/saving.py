"""The file that a plot goes to."""

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from vkq.errors import InputError
from vkq.extras import install_command
from vkq.files import write_result

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FORMATS = (".png", ".svg", ".pdf")


def check_plot(path: Path) -> None:
    """Refuses a plot that cannot be drawn, before the measurements take their time."""
    if path.suffix.lower() not in _FORMATS:
        raise InputError(f"cannot draw {path}: end its name with one of {', '.join(_FORMATS)}")
    if not path.parent.is_dir():
        raise InputError(f"cannot draw {path}: there is no folder {path.parent}")
    if find_spec("matplotlib") is None:
        raise InputError(f"plots need matplotlib: {install_command('plot')}")


def save_figure(figure: "Figure", path: Path, dpi: int = 100) -> None:
    from matplotlib import rc_context

    try:
        # Publishers refuse the Type 3 fonts that a PDF would get by default.
        with rc_context({"pdf.fonttype": 42}), write_result(path) as file:
            figure.savefig(file, format=path.suffix[1:].lower(), dpi=dpi)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
