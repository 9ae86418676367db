"""Install the wheel for another system, and use it from the command line on lavapipe.

`windows` is CPython for Windows under Wine, and `aarch64` is Debian's Python under qemu.
"""

import asyncio
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import check_wheel
import debian
import rattler

ROOT = Path(__file__).resolve().parent.parent
LAVAPIPE = "libvulkan1", "mesa-vulkan-drivers"
# No one code page of Windows has all of this text, and only a shell should expand it.
PROMPT, MODEL = "Grüße, 世界: what is %PATH%?", "modèle 世界"
# Rounding activations would magnify the small differences between two systems' floats.
GREEDY = "--temperature", "0", "--max-tokens", "8", "--act-bits", "16"


def pip(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "pip", "-qq", *map(str, arguments)], check=True)


def for_target(python: str, *platforms: str) -> list[str]:
    return [
        "--only-binary=:all:",
        f"--python-version={python}",
        *(f"--platform={p}" for p in platforms),
    ]


class Windows:
    """Wine finds its files by absolute paths, so it gets a root of its own, with no network."""

    PYTHON = "3.12"
    ENTER = """ip link set lo up && mount --rbind /dev "$0/dev" && mount --rbind /proc "$0/proc" &&
        exec unshare --root "$0" --wd /work "$@" """

    def __init__(self) -> None:
        self._root = debian.unpacked(
            debian.BUILD / "wine", "wine64", "coreutils", "libc-bin", *LAVAPIPE
        )
        self.folder = self._root / "work"
        self._wine = "usr/lib/x86_64-linux-gnu/wine"
        if not (self._root / "python/python.exe").exists():
            self._prepare_root()
            asyncio.run(self._install_python())

    def install(self, wheel: Path) -> None:
        # pip reads the markers of dependencies for this system, so one for Windows is named.
        # NumPy 2 calls functions that Wine 10's C library lacks.
        wanted = f"{wheel}[serve]", "colorama", "numpy<2", *for_target(self.PYTHON, "win_amd64")
        pip("download", "--dest", self.folder / "wheels", *wanted)
        install = (
            "python",
            "-m",
            "pip",
            "install",
            "-q",
            "--no-index",
            "--no-compile",
            "-f",
            "wheels",
        )
        run(self, *install, "vkq[serve]", "numpy<2")
        run(self, *install, "--force-reinstall", "--no-deps", "vkq")

    def command(self, program: str) -> tuple[list[Path | str], dict[str, str]]:
        namespaces = "unshare", "--map-root-user", "--mount", "--net"
        environment = {
            "PATH": "/usr/sbin:/usr/bin:/sbin:/bin",
            "HOME": "/root",
            "LANG": "C.UTF-8",
            "XDG_RUNTIME_DIR": "/tmp",
            "WINEDEBUG": "-all",
            "WINEDLLOVERRIDES": "mscoree,mshtml,winedbg.exe,winemenubuilder.exe=",
            "WINEPATH": r"Z:\python;Z:\python\Library\bin;Z:\python\Scripts",
            "VKQ_CACHE": "cache",
            "VK_DRIVER_FILES": "/usr/share/vulkan/icd.d/lvp_icd.json",
        }
        path = "python.exe" if program == "python" else f"Scripts/{program}.exe"
        wine = f"/{self._wine}/wine", f"/python/{path}"
        return [*namespaces, "sh", "-c", self.ENTER, self._root, *wine], environment

    def _prepare_root(self) -> None:
        """Does what installing the packages would have."""
        root = self._root
        for name in "dev", "proc", "root", "tmp":
            (root / name).mkdir(exist_ok=True)
        for name in "bin", "lib", "lib64":
            (root / name).unlink(missing_ok=True)
            (root / name).symlink_to(f"usr/{name}")
        (root / "etc/passwd").write_text("root:x:0:0::/root:/bin/sh\n")
        zlib = bytearray((root / "usr/x86_64-w64-mingw32/lib/zlib1.dll").read_bytes())
        zlib[64:81] = b"Wine builtin DLL\0"
        (root / self._wine / "x86_64-windows/zlib1.dll").write_bytes(zlib)

    async def _install_python(self) -> None:
        system, packages = rattler.Platform("win-64"), [f"python {self.PYTHON}.*", "pip"]
        windows = rattler.GenericVirtualPackage(
            rattler.PackageName("__win"), rattler.Version("10"), rattler.BuildString("0")
        )
        records = await rattler.solve(
            ["conda-forge"], packages, platforms=[system, "noarch"], virtual_packages=[windows]
        )
        await rattler.install(records, self._root / "python", platform=system, show_progress=False)


class Aarch64:
    """It is a Cortex-A76, as in a Raspberry Pi 5."""

    def __init__(self) -> None:
        self.folder = debian.BUILD / "aarch64-work"
        packages = "python3", *LAVAPIPE
        self._root = debian.unpacked(debian.BUILD / "aarch64", *packages, architecture="arm64")
        self._qemu = debian.unpacked(debian.BUILD / "qemu", "qemu-user", alone=True)

    def install(self, wheel: Path) -> None:
        """This system's pip does it, which takes a tenth of the time."""
        python = (self._root / "usr/bin/python3").resolve().name.removeprefix("python")
        platforms = (f"manylinux_2_{glibc}_aarch64" for glibc in range(17, 37))
        target = (
            "--target",
            self.folder / "site",
            *for_target(python, *platforms, "manylinux2014_aarch64"),
        )
        pip("install", "--no-compile", "--no-warn-conflicts", *target, f"{wheel}[serve]")

    def command(self, program: str) -> tuple[list[Path | str], dict[str, str]]:
        qemu = self._qemu / "usr/bin/qemu-aarch64", "-cpu", "cortex-a76"
        python = *debian.loader(self._root, "arm64"), self._root / "usr/bin/python3"
        environment = {
            "HOME": self.folder,
            "LANG": "C.UTF-8",
            "PYTHONHOME": self._root / "usr",
            "PYTHONPATH": self.folder / "site",
            "VK_DRIVER_FILES": self._root / "usr/share/vulkan/icd.d/lvp_icd.json",
            "VK_LOADER_LAYERS_DISABLE": "~all~",
            "VKQ_SELF_TEST": "0",  # emulated, its compiling takes many minutes
        }
        script = [self.folder / "site/bin" / program] * (program != "python")
        return [*qemu, *python, *script], {k: str(v) for k, v in environment.items()}


class Native:
    """The checkout on this system, which gives the answers to expect."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def command(self, program: str) -> tuple[list[Path | str], dict[str, str]]:
        cache = {"VKQ_CACHE": str(self.folder / "native-cache")}
        return [Path(sys.executable).with_name(program)], os.environ | cache


System = Windows | Aarch64 | Native


def run(system: System, program: str, *arguments: str, typed: str = "") -> str:
    print(f"{type(system).__name__}: {program} {' '.join(arguments)}", flush=True)
    command, environment = system.command(program)
    done = subprocess.run(
        [*command, *arguments],
        cwd=system.folder,
        env=environment,
        input=typed.encode(),
        stdout=subprocess.PIPE,
        timeout=1800,
    )
    if done.returncode:
        sys.exit(f"{done.stdout.decode(errors='replace')}\nIt exited with {done.returncode}.")
    return done.stdout.decode().replace("\r\n", "\n")


def write_models(folder: Path) -> None:
    sys.path.append(str(ROOT / "tests/support"))
    from transformers import AutoTokenizer

    from gguf_files import bpe_metadata, convert
    from tiny_models import write_llama

    model = write_llama(folder / MODEL, num_hidden_layers=1, intermediate_size=256)
    vocabulary = bpe_metadata(AutoTokenizer.from_pretrained(model), "gpt-2")
    convert(model, "Q4_0").write(folder / "tiny.gguf", vocabulary)
    shutil.copytree(ROOT / "tests/data/saved-v1", folder / "saved")


def require_same(what: str, got: object, wanted: object) -> None:
    if got != wanted:
        sys.exit(f"{what} is {got!r}, and should be {wanted!r}")


def use(system: Windows | Aarch64) -> None:
    native = Native(system.folder)

    def answer(model: str, backend: str, *options: str) -> None:
        command = "vkq", "run", model, PROMPT, *GREEDY, *options, "--json", "--backend"
        got, wanted = (
            json.loads(run(system, *command, backend)),
            json.loads(run(native, *command, "numpy")),
        )
        for key in "prompt_tokens", "text":
            require_same(f"The answer's {key}", got[key], wanted[key])

    print(run(system, "vkq", "devices"))
    answer("tiny.gguf", "vulkan", "--act-bits", "8")  # or it would use no low-bit kernel
    answer("saved", "numpy")
    for _ in range(2):  # the second reads the cache
        answer(MODEL, "numpy", "--bits", "8.5")
    if isinstance(system, Windows):  # where files, pipes and sockets behave differently
        for command in ("run", "saved"), ("chat", "saved"):
            line = "vkq", *command, *GREEDY, "--backend", "numpy"
            require_same(
                "The output", *(run(one, *line, typed=f"{PROMPT}\n") for one in (system, native))
            )
        run(system, "vkq", "cache", "clear")
        (system.folder / "text.txt").write_bytes((ROOT / "LICENSE").read_bytes())
        run(
            system,
            "vkq",
            "quantize",
            MODEL,
            "--bits",
            "4",
            "--calibration",
            "text.txt",
            "-o",
            "four",
        )
        answer("four", "numpy")
        (system.folder / "client.py").write_text(check_wheel.SERVER)
        run(system, "python", "client.py", "saved")


def check(system: Windows | Aarch64) -> None:
    shutil.rmtree(system.folder, ignore_errors=True)
    pip("wheel", "--no-deps", "--wheel-dir", system.folder / "wheels", ROOT)
    system.install(*system.folder.glob("wheels/vkq-*.whl"))
    write_models(system.folder)
    use(system)
    print(f"The wheel runs on {type(system).__name__}")


if __name__ == "__main__":
    check({"windows": Windows, "aarch64": Aarch64}[sys.argv[1]]())
