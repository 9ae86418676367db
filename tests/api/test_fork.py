"""A forked child gets answers or an error, never a hang, and leaves its parent's model alone."""

import subprocess
import sys

import pytest

from environment import DATA

# A child that hangs is ended by its alarm, and so shows in its status.
PROGRAM = """
import os, signal, sys, threading, numpy, vkq

path, backend = sys.argv[1:]
model, ones = vkq.load(path, backend=backend, context=64), numpy.ones((1, 64), int)
text = lambda: "".join(model.generate("a", max_tokens=3, temperature=0))
product = lambda: vkq.matmul(ones, vkq.pack(ones), backend=backend).item()
wanted, _ = text(), product()

def in_child(**calls):
    if child := os.fork():
        return print("status", os.waitpid(child, 0)[1], flush=True)
    signal.alarm(60)
    for name, call in calls.items():
        try:
            print(name, call())
        except vkq.Error as error:
            print(name, "refused" if "fork" in str(error) else error)
    sys.exit()

unfinished = model.generate("a", max_tokens=50, temperature=0)
next(unfinished)
in_child()
in_child(text=lambda: text() == wanted, rest=lambda: bool(list(unfinished)), product=product)

inside, leave = threading.Event(), threading.Event()
step = lambda: (inside.set(), leave.wait())
threading.Thread(target=model._engine._lock.alone, args=[step]).start()
inside.wait()
in_child(busy=text)
leave.set()
print("parent", text() == wanted, product())
"""


@pytest.mark.parametrize(
    ("backend", "used"),
    [
        ("numpy", "text True, rest True, product 64"),
        ("vulkan", "text refused, rest refused, product refused"),
    ],
)
def test_a_child_can_exit_and_its_parent_goes_on(backend, used):
    command = [sys.executable, "-W", "ignore", "-c", PROGRAM, DATA / "saved-v1", backend]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.stderr == ""
    wanted = f"status 0, {used}, status 0, busy refused, status 0, parent True 64"
    assert ", ".join(done.stdout.splitlines()) == wanted
