"""Runs the `vkq` command on a pseudo-terminal, with a model that says what it is told to."""

import json
import os
import re
import shutil
import sys
from itertools import cycle

import pexpect
import pyte

from environment import DATA

ENTER, UP, CTRL_C, CTRL_D = "\r", "\x1b[A", "\x03", "\x04"
FOREVER, HANG = "<forever>", "<hang>"  # at the end of an answer: say it for ever, or then wait
THINKING = """{% for m in messages %}{{ m.content }}
{% endfor %}{{ "<think></think>" if enable_thinking is false else reasoning_effort }}"""


def copy_model(folder, template=None):
    """A tiny model with a chat template and a long context, made without PyTorch."""
    path = shutil.copytree(DATA / "saved-v1", folder) / "config.json"
    config = json.loads(path.read_text()) | {"max_position_embeddings": 40960}
    del config["quantization_config"]["checksums"]["config.json"]
    path.write_text(json.dumps(config))
    if template:
        (folder / "chat_template.jinja").write_text(template)
    return folder


def pasted(text):
    return "\x1b[200~" + text.replace("\n", "\r") + "\x1b[201~"


class Terminal:
    """`lines` is what a user would see, scrollback included. `raw` is all that was sent."""

    def __init__(self, *arguments, answers=(), **environment):
        self.raw, self._screen = "", pyte.HistoryScreen(80, 12, history=10_000)
        self._parser = pyte.Stream(self._screen)
        self._process = pexpect.spawn(
            sys.executable,
            [__file__, json.dumps(answers), *map(str, arguments)],
            env=os.environ | {"TERM": "xterm", "COLUMNS": "80", "LINES": "12"} | environment,
            dimensions=(12, 80),
            encoding="utf-8",
            timeout=120,
        )
        self._process.delaybeforesend = None
        self.send = self._screen.write_process_input = self._process.send

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._process.close(force=True)

    @property
    def lines(self):
        gone = ("".join(row[x].data for x in range(80)) for row in self._screen.history.top)
        return "\n".join(map(str.rstrip, [*gone, *self._screen.display])).rstrip().split("\n")

    def wait_for(self, pattern):
        """Reads until the text on the screen ends in this."""
        while not re.search(rf"(?:{pattern})\Z", "\n".join(self.lines)):
            assert self._read(), f"no {pattern!r} in {self.lines}"

    def say(self, keys):
        """Types at the prompt, and gives the lines that come before the next prompt."""
        self.wait_for(r"(?m:^)>")
        start = len(self.lines)
        self.send(keys + ENTER)
        while len(self.lines) <= start or self.lines[-1] != ">":
            assert self._read(), self.lines
        return self.lines[start:-1]

    def finish(self):
        """Reads to the end, and gives the exit status."""
        while self._read():
            pass
        return self._process.wait()

    def _read(self):
        try:
            text = self._process.read_nonblocking(1 << 16)
        except pexpect.EOF:
            return False
        self.raw += text
        self._parser.feed(text)
        return True


def _main(answers, *arguments):
    import signal

    from vkq.api.loader import Loader
    from vkq.cli import main
    from vkq.engine import Engine

    start, answers = Loader.start, cycle(json.loads(answers) or [""])

    def start_scripted(loader, *arguments):
        def stream(engine, request):
            answer = next(answers)
            tokens = loader.encode(answer.removesuffix(FOREVER).removesuffix(HANG))
            yield from cycle(tokens) if answer.endswith(FOREVER) else tokens
            if answer.endswith(HANG):
                signal.pause()
            yield min(loader.tokenizer.stop_ids)

        Engine.stream = stream
        return start(loader, *arguments)

    Loader.start = start_scripted
    main(arguments, prog_name="vkq")


if __name__ == "__main__":
    _main(*sys.argv[1:])
