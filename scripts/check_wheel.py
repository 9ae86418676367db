"""Build the wheel and run it on lavapipe as a user would: no checkout, no shader compiler."""

import os
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PRODUCT = """
import sys
import numpy as np
import vkq

assert vkq.__file__.startswith(sys.prefix), vkq.__file__
random = np.random.default_rng(0)
x = random.integers(-128, 128, (3, 200), dtype=np.int8)
w = random.integers(-1, 2, (70, 200))
np.testing.assert_array_equal(vkq.matmul(x, vkq.pack(w, "ternary"), backend="vulkan"), x @ w.T)
"""
CUDA = """
from vkq.backends.cuda.compiler import binary
from vkq.backends.cuda.launch import Kernel

assert binary(Kernel.of("merge", THREADS=32), 80)
"""
SERVER = """
import http.client, json, re, subprocess, sys

line = ["vkq", "serve", sys.argv[1], "--port", "0", "--backend", "numpy"]
server = subprocess.Popen(line, stderr=subprocess.PIPE, text=True)
try:
    for said in server.stderr:
        print(said, end="")
        if port := re.search(r":([0-9]+)/v1$", said):
            break
    connection = http.client.HTTPConnection("127.0.0.1", int(port[1]))
    connection.request("POST", "/v1/completions", json.dumps({"prompt": "a", "max_tokens": 1}))
    assert json.load(connection.getresponse())["usage"]["completion_tokens"] == 1
finally:
    server.terminate()
assert server.wait() == 0 or sys.platform == "win32"  # which has no gentle way to terminate
"""


def check(folder: Path) -> None:
    # This goes by way of the source archive, so it checks that too.
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, ROOT], check=True)
    (wheel,) = folder.glob("*.whl")
    venv.create(folder / "venv", with_pip=True, symlinks=True)
    programs = folder / "venv" / "bin"
    subprocess.run([programs / "pip", "install", "--quiet", wheel], check=True)

    (driver,) = ROOT.glob(".tools/share/vulkan/icd.d/lvp*.json")
    environment = os.environ | {
        "PATH": str(programs),
        "PYTHONPATH": "",
        "VK_DRIVER_FILES": str(driver),
        "VKQ_CACHE": str(folder / "cache"),
    }
    for command in (["vkq", "devices"], ["python", "-c", PRODUCT]):
        subprocess.run(command, cwd=folder, env=environment, check=True)
    subprocess.run([programs / "pip", "install", "--quiet", f"{wheel}[serve]"], check=True)
    command = ["python", "-c", SERVER, ROOT / "tests/data/saved-v1"]
    subprocess.run(command, cwd=folder, env=environment, check=True, timeout=120)
    # The `cuda` extra, less cuBLAS, which is large and needs a GPU.
    compiler = ["cuda-bindings>=13,<14", "nvidia-cuda-nvrtc==13.0.*"]
    subprocess.run([programs / "pip", "install", "--quiet", *compiler], check=True)
    subprocess.run(["python", "-c", CUDA], cwd=folder, env=environment, check=True)
    print(f"{wheel.name} runs outside the checkout")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        check(Path(temporary).resolve())
