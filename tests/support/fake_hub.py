"""A stand-in for the Hugging Face hub on a loopback port, and the folder that it serves."""

import json
import os
import re
import shutil
import subprocess
import sys
import threading
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tiny_models import write_llama


@pytest.fixture(scope="module")
def pristine(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def folder(pristine, tmp_path):
    return shutil.copytree(pristine, tmp_path / "un modèle")


class FakeHub(BaseHTTPRequestHandler):
    """Serves `server.folder` as the repository owner/model."""

    COMMITS = {"main": "a" * 40, "dev": "b" * 40}  # noqa: RUF012

    def do_GET(self):
        self.server.requests.append(self.path)
        path = self.path.partition("?")[0]
        root = self.server.folder
        found = (file for file in root.rglob("*") if file.is_file())
        files = {file.relative_to(root).as_posix(): file.read_bytes() for file in found}
        asked = re.search(r"/(?:resolve|tree|revision)/([^/]+)/?(.*)", path)
        revision, name = asked.groups() if asked else ("main", "")
        self.commit = self.COMMITS.get(revision, revision)
        if "owner/gated" in path:
            self.reply(b"", 403, "GatedRepo")
        elif "owner/forbidden" in path:
            self.reply(b"", 403)
        elif "owner/model" not in path:
            self.reply(b"", 404, "RepoNotFound")
        elif self.commit not in self.COMMITS.values():
            self.reply(b"", 404, "RevisionNotFound")
        elif "/tree/" in path:  # some mirrors have no such route
            self.reply(b"", 404)
        elif path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in files]
            info = {"id": "owner/model", "sha": self.commit, "siblings": siblings}
            self.reply(json.dumps(info).encode())
        elif name in files:
            self.reply(files[name])
        else:
            self.reply(b"", 404, "EntryNotFound")

    do_HEAD = do_GET

    def reply(self, body, status=200, error=""):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", sha256(body).hexdigest())
        self.send_header("X-Repo-Commit", self.commit)
        self.send_header("X-Error-Code", error)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


OPEN = """
import sys
from vkq.models import open_checkpoint
from vkq.errors import ModelError
from vkq.models import build_graph
try:
    checkpoint = open_checkpoint(sys.argv[1])
    print(build_graph(checkpoint).vocabulary, checkpoint.tokenizer.has_chat_template)
except ModelError as error:
    print(error)
"""


COMMANDS = """
import json, sys
from click.testing import CliRunner
from vkq.cli import main
runs = [CliRunner().invoke(main, line.split(), catch_exceptions=False) for line in sys.argv[1:]]
print(json.dumps([run.output for run in runs]))
"""


@pytest.fixture
def hub(folder, tmp_path):
    """`hub.open(id)` runs in a new process, since the hub's client reads its settings on import.

    So does `hub.commands(...)`, which gives the output of each `vkq` command line.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), FakeHub) as server:
        environment = {k: v for k, v in os.environ.items() if not k.startswith("HF_")} | {
            "HF_HOME": str(tmp_path / "home"),
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
            "VKQ_CACHE": str(tmp_path / "cache"),
            "NO_PROXY": "127.0.0.1",
        }
        server.folder, server.requests = folder, []
        server.open = lambda repo, **settings: subprocess.check_output(
            [sys.executable, "-c", OPEN, repo], env=environment | settings, text=True
        ).strip()
        server.commands = lambda *lines, **settings: json.loads(
            subprocess.check_output(
                [sys.executable, "-c", COMMANDS, *lines], env=environment | settings
            )
        )
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
