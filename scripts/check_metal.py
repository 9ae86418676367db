"""Translate each module that a Mac would get to Metal, with SPIRV-Cross, as MoltenVK does.

Apple's compiler runs only on a Mac, so the result is not compiled.
"""

import re
import subprocess
import sys

import debian

from vkq.backends.spirv.capabilities import TIER_FEATURES
from vkq.backends.spirv.pipelines import pipeline, pipeline_names

METAL = "20300"  # of macOS 11, the first on Apple silicon


def arrays_of_unknown_length(source: str) -> set[str]:
    """Lengths that depend on a function constant. Metal wants them known before those are."""
    unknown = set(re.findall(r"(\w+) \[\[function_constant", source))
    for name, value in re.findall(r"^constant \w+ (\w+) = (.*);$", source, re.MULTILINE):
        if unknown.intersection(re.findall(r"\w+", value)):
            unknown.add(name)
    return unknown.intersection(re.findall(r", (\w+)>", source))


def main() -> None:
    root = debian.unpacked(debian.BUILD / "spirv-cross", "spirv-cross")
    command = [*debian.loader(root), root / "usr/bin/spirv-cross", "--msl", "--msl-version", METAL]
    modules = [pipeline(name) for name in pipeline_names()]
    modules = [one for one in modules if not one.features & TIER_FEATURES["matrix"]]
    faults = []
    for module in modules:
        done = subprocess.run([*command, "-"], input=module.code, capture_output=True)
        source = done.stdout.decode()
        if done.returncode or "kernel void" not in source or "unimplemented" in source:
            faults.append(f"{module.name} is not translated: {done.stderr.decode().strip()}")
        elif lengths := arrays_of_unknown_length(source):
            faults.append(f"{module.name} sizes arrays by function constants: {sorted(lengths)}")
    if faults:
        sys.exit("\n".join(faults))
    version = debian.versions(root)["spirv-cross"]
    print(f"SPIRV-Cross {version} translates all {len(modules)} modules without matrix units")


if __name__ == "__main__":
    main()
