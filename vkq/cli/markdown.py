"""Draws Markdown on a terminal while it is being written."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import dropwhile

from markdown_it import MarkdownIt
from markdown_it.token import Token
from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.live import Live
from rich.markdown import CodeBlock, Markdown
from rich.syntax import Syntax
from rich.text import Text

from vkq.cli.screen import printable, unguarded_output

# Rich's own parser takes HTML, and then drops it: `List<int>` would lose its type.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["strikethrough", "table"])
_PARSER.disable(["reference", "text_join"])  # the latter would hide which text was escaped
_BLOCK_PARSER = MarkdownIt("commonmark", {"html": False}).enable("table")
_BLOCK_PARSER.disable(["reference", "inline"])
# What stands before and after a star that multiplies, or that matches file names.
_ENDS_OPERAND, _STARTS_PATH = re.compile(r"[\w)\]}/.^]\Z", re.ASCII), re.compile(r"[./](?!\.)")
_FRAMES_PER_SECOND = 12


@contextmanager
def markdown_writer() -> Iterator[Callable[[str], None]]:
    """Gives `write(piece)`."""
    stream = _Stream(Console(file=unguarded_output()))
    with stream.live:
        try:
            yield stream.write
        finally:
            stream.finish()


class _Code(CodeBlock):
    """Rich would indent code by a space, which breaks Python that is copied from the screen."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield Syntax(str(self.text).rstrip(), self.lexer_name, theme=self.theme, word_wrap=True)


class _Document(Markdown):
    elements = Markdown.elements | {"fence": _Code, "code_block": _Code}


class _Stream:
    """Prints each finished block once, and redraws only the one that is still growing.

    A terminal cannot redraw what has scrolled away, so a tall block shows its end until it is done.
    """

    def __init__(self, console: Console) -> None:
        self._console, self._growing, self._has_printed = console, "", False
        self.live = Live(
            console=console,
            get_renderable=self._growing_end,
            refresh_per_second=_FRAMES_PER_SECOND,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )

    def write(self, piece: str) -> None:
        self._growing += printable(piece)
        if "\n" not in piece:
            return
        lines = self._growing.split("\n")
        tokens = _BLOCK_PARSER.parse("\n".join(lines[:-1]))  # half a line may look like any block
        starts = [token.map[0] for token in tokens if token.level == 0 and token.map]
        if len(starts) > 1:
            self._growing = "\n".join(lines[starts[-1] :])
            self._print("\n".join(lines[: starts[-1]]))

    def finish(self) -> None:
        last, self._growing = self._growing, ""
        self._print(last)

    def _print(self, source: str) -> None:
        if lines := self._lines(source):
            self._has_printed = True
            self.live.refresh()
            self._console.print(Text("\n").join(lines))

    def _growing_end(self) -> Text:
        return Text("\n").join(self._lines(self._growing)[-max(self._console.height - 2, 1) :])

    def _lines(self, source: str) -> list[Text]:
        document = _Document("", code_theme="ansi_dark", hyperlinks=False)
        document.parsed = _PARSER.parse(source)
        for token in document.parsed:
            _keep_as_written(token.children or [])
        lines = self._drawn(document)
        # Rich draws nothing for "42.", renumbers lists, and cuts or drops a table's cells.
        languages = "".join(token.info for token in document.parsed if token.type == "fence")
        shown = "".join(line.plain for line in lines)
        if not shown or Counter(filter(str.isalnum, source)) - Counter(shown + languages):
            lines = self._drawn(Text(source))
        return [Text(), *lines] if lines and self._has_printed else lines

    def _drawn(self, renderable: RenderableType) -> list[Text]:
        lines = []
        for segments in self._console.render_lines(renderable, pad=False):
            # The parser decodes %1b in a link, so its output is made printable again.
            line = Text.assemble(*((printable(s.text), s.style or "") for s in segments))
            line.rstrip()
            lines.append(line)
        for _ in range(2):  # drops the blank lines at both ends
            lines = list(dropwhile(lambda line: not line.plain, lines))[::-1]
        return lines


def _keep_as_written(inline: list[Token]) -> None:
    """Undoes the markup that a model seldom means: 2*3*4 is not 234, nor is __init__ bold."""
    opened = []
    for at, token in enumerate(inline):
        if token.type == "softbreak":  # a poem keeps its lines
            token.type = "hardbreak"
        elif token.type == "text_special":  # an entity, or a backslash as in LaTeX and paths
            _make_text(token)
        elif token.type in ("em_open", "strong_open"):
            opened.append(at)
        elif token.type in ("em_close", "strong_close"):
            start = opened.pop()
            before, after = inline[start - 1].content if start else "", inline[start + 1].content
            if "_" in token.markup or _ENDS_OPERAND.search(before) or _STARTS_PATH.match(after):
                _make_text(inline[start])
                _make_text(token)


def _make_text(token: Token) -> None:
    token.type, token.tag, token.nesting, token.content = "text", "", 0, token.markup
