"""Puts the drivers' statistics, which each names in its own way, under common names."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import click

# In the order of RADV, ANV, Turnip, Honeykrisp, PanVK and V3DV, where each has one of its own.
_NAMES = {
    "instructions": ("Instructions", "Instruction Count"),
    "registers": ("VGPRs", "Max live registers", "Registers used", "GPRs"),
    "occupancy": (
        "Subgroups per SIMD",
        "Max dispatch width",
        "Max Waves Per Core",
        "Threads",
        "Thread Count",
    ),
    "spills": ("Spilled VGPRs", "Spills", "STP Count", "TMU Spills"),
    "scratch_bytes": ("Scratch size", "Scratch Memory Size", "Scratch", "Spill Size"),
}
_DOT = re.compile(r"\b(v_dot4|dp4a|v8dot|IDP)")
_MATRIX = re.compile(r"\b(v_wmma|dpas)")


class Counts(NamedTuple):
    """Registers and occupancy are in each driver's own units, or 0 if it won't say."""

    instructions: int
    registers: int
    occupancy: int
    spills: int
    scratch_bytes: int  # for spills, and for arrays that are not kept in registers
    dot_instructions: int
    matrix_instructions: int

    @property
    def fits(self) -> bool:
        return not (self.spills or self.scratch_bytes)


def read_counts(statistics: Mapping[str, float], assembly: str) -> Counts:
    found = {
        field: next((int(statistics[name]) for name in names if name in statistics), None)
        for field, names in _NAMES.items()
    }
    if found["spills"] is None or found["instructions"] is None:  # or every budget would be met
        raise click.ClickException(f"Mesa has renamed its statistics: {', '.join(statistics)}")
    seen = (len(pattern.findall(assembly)) for pattern in (_DOT, _MATRIX))
    return Counts(*(value or 0 for value in found.values()), *seen)
