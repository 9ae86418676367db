"""The commands that install vkq's optional dependencies."""

import shlex
import sys


def install_command(extra: str) -> str:
    """pip reads an installed package's extras, whether it came from a clone, a wheel or a URL.

    The interpreter is named since its environment may not be active, as under pipx or `make run`.
    """
    python = sys.executable if sys.platform == "win32" else shlex.quote(sys.executable)
    return f'{python} -m pip install "vkq[{extra}]"'
