"""Unpacks packages of Debian unstable into a folder.

apt gets a state of its own under build/, so nothing is installed and root is not needed.
"""

import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

BUILD = Path(__file__).resolve().parent.parent / "build"
TRIPLETS = {"amd64": "x86_64-linux-gnu", "arm64": "aarch64-linux-gnu"}
_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"


def unpacked(root: Path, *packages: str, architecture: str = "amd64", alone: bool = False) -> Path:
    """Fills `root` with the packages and, unless `alone`, all that they depend on.

    A folder that has them is left as it is: delete it to get newer ones.
    """
    if all(name in versions(root) for name in packages):
        return root
    print(f"Unpacking {', '.join(packages)} into {root}", file=sys.stderr)
    command = ["download"] if alone else ["install", "--download-only"]
    debs = _download(architecture, *command, *packages)
    root.mkdir(parents=True, exist_ok=True)
    for deb in debs:
        _run("dpkg-deb", "--extract", deb, root)
        deb.unlink()
    (root / "packages").write_text("\n".join(deb.stem for deb in debs))
    return root


def versions(root: Path) -> dict[str, str]:
    listed = (root / "packages").read_text().split() if (root / "packages").exists() else []
    return {name: version for name, version, _ in (line.split("_") for line in listed)}


def loader(root: Path, architecture: str = "amd64") -> list[Path | str]:
    """What to put before a program from `root`, which needs unstable's C library."""
    libraries = root / "usr/lib" / TRIPLETS[architecture]
    return [next(libraries.glob("ld-linux-*")), "--library-path", libraries]


def _download(architecture: str, *command: str) -> list[Path]:
    state = BUILD / f"apt-{architecture}"
    archives = state / "archives"
    shutil.rmtree(archives, ignore_errors=True)
    for folder in archives / "partial", state / "lists/partial":
        folder.mkdir(parents=True, exist_ok=True)
    (state / "status").touch()
    (state / "sources.list").write_text(f"deb [signed-by={_KEYRING}] {_mirror()} unstable main\n")
    settings = {
        "Dir::State": state,
        "Dir::State::status": state / "status",
        "Dir::Cache": state,
        "Dir::Etc::sourcelist": state / "sources.list",
        "Dir::Etc::sourceparts": "-",
        "APT::Architecture": architecture,
        "APT::Architectures": architecture,
        "APT::Install-Recommends": "false",
        "Acquire::Retries": "3",
    }
    apt = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in settings.items())]
    _run(*apt, "--error-on=any", "update")
    _run(*apt, *command, folder=archives)
    return sorted(archives.glob("*.deb"))


@cache
def _mirror() -> str:
    """The Debian mirror that this system uses."""
    listed = _run("apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)")
    for address in listed.split():
        if address.rstrip("/").endswith("/debian"):
            return address
    sys.exit("apt has no Debian mirror here: run this in a Debian container")


def _run(*command: object, folder: Path | None = None) -> str:
    words = list(map(str, command))
    if not shutil.which(words[0]):
        sys.exit(f"{words[0]} is missing: run this in a Debian container")
    done = subprocess.run(words, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(words)} failed:\n{done.stderr[-2000:]}")
    return done.stdout
