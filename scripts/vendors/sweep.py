"""Compiles the pipelines that a target's models would use, and holds them to their budgets."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from vendors import workloads
from vendors.compiler import Compiler, Refused
from vendors.counts import Counts
from vendors.targets import Target
from vendors.workloads import Use
from vkq.backends.spirv.pipelines import pipeline

# The matmuls of `must_fit` have no spills at all in Mesa 26.2. This leaves room for a later one.
MATMUL_BUDGET = 24
OTHER_BUDGET = 160  # for the other pipelines, except on a small GPU
_DOT_PRODUCT, _COOPERATIVE_MATRIX = 6019, 6022  # SPIR-V's capabilities


def must_fit(use: Use, target: Target) -> bool:
    if target.is_small:
        return use.is_narrow_decode
    return use.is_matmul and use.form != "mixed" and "float" not in use.task.kernel


@dataclass
class Sweep:
    compiler: Compiler
    compiled: list[tuple[Use, Counts]] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)

    def run(self, sample: bool) -> Iterator[tuple[Use, Counts]]:
        target = self.compiler.target
        for use in workloads.uses(self.compiler.caps):
            if use.is_sampled if sample else _is_swept(use, target):
                try:
                    counts = self.compiler.counts(use.task)
                except Refused as error:
                    self.faults.append(f"{target.title}, {use}: {error}")
                    continue
                self.faults += (f"{target.title}, {use}: {f}" for f in _faults(use, counts, target))
                self.compiled.append((use, counts))
                yield use, counts
        if target.has_dot and not any(counts.dot_instructions for _, counts in self.compiled):
            self.faults.append(f"{target.title}: no pipeline uses its dot instruction")

    def summary(self) -> dict[str, Any]:
        target, caps = self.compiler.target, self.compiler.caps
        bound = [counts for use, counts in self.compiled if must_fit(use, target)]
        rest = [counts for use, counts in self.compiled if not must_fit(use, target)]
        decode = workloads.planned("llama-8b", "ternary", caps)["decode"]
        row = {"gpu": target.title, "subgroup": caps.subgroup}
        # Up to the head, less the embedding, whose number of shards varies.
        layer = decode[: next(i for i, t in enumerate(decode) if t.label.endswith("x14336")) + 1]
        row["dispatches"] = sum(task.kernel not in ("embed", "prefetch") for task in layer)
        for name, group in ("matmuls", bound), ("others", rest):
            row |= {name: len(group), f"{name}_that_spill": sum(not c.fits for c in group)}
            row[f"most_spills_in_{name}"] = max((c.spills for c in group), default=0)
        seen = {
            "dot": any(counts.dot_instructions for counts in bound),
            "matrix": any(counts.matrix_instructions for counts in bound),
        }
        return row | {"seen": ", ".join(kind for kind in seen if seen[kind]) or "neither"}


def _is_swept(use: Use, target: Target) -> bool:
    """A slow compiler gets what must fit, and the sample in three formats."""
    is_typical = use.is_sampled and use.form in ("binary", "mixed", "Q4_K")
    return not target.on_request or is_typical or must_fit(use, target)


def _faults(use: Use, counts: Counts, target: Target) -> Iterator[str]:
    budget = MATMUL_BUDGET if must_fit(use, target) else None if target.is_small else OTHER_BUDGET
    if budget is not None and counts.spills > budget:
        yield f"{counts.spills} spills, where the budget is {budget}"
    if must_fit(use, target) and counts.scratch_bytes and not counts.spills:
        yield f"it keeps arrays in {counts.scratch_bytes} bytes of scratch memory"
    declared = pipeline(use.task.kernel).capabilities
    if target.has_dot and _DOT_PRODUCT in declared and not counts.dot_instructions:
        yield "its dot products are emulated"
    if _COOPERATIVE_MATRIX in declared and not counts.matrix_instructions:
        yield "its matrix products are emulated"
