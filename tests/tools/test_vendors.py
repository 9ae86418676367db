"""What `make vendors` plans and how it judges, without Mesa."""

import importlib
from types import SimpleNamespace

import click
import pytest

from devices import LARGE, VENDOR_GPUS
from environment import ROOT
from vkq.backends.spirv.profiles import held_to


@pytest.fixture
def vendors(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    names = "compiler", "counts", "sweep", "targets", "workloads"
    return SimpleNamespace(**{n: importlib.import_module(f"vendors.{n}") for n in names})


def kernels(vendors, model, form, caps):
    steps = vendors.workloads.planned(model, form, caps)
    ignored = "embed", "prefetch"
    return {
        step: [task.kernel for task in tasks if task.kernel not in ignored]
        for step, tasks in steps.items()
    }


def test_every_target_has_its_capabilities_here(vendors):
    assert VENDOR_GPUS.keys() == vendors.targets.TARGETS.keys() - {"hd-620"}


def test_a_mac_plans_as_few_dispatches_as_any_gpu(vendors):
    for case in ("llama-8b", "ternary"), ("smollm2-135m", "ternary"), ("qwen3.5-35b-a3b", "Q4_K"):
        mac = kernels(vendors, *case, VENDOR_GPUS["m1"])
        for other in LARGE, VENDOR_GPUS["rdna3"]:
            for step, tasks in kernels(vendors, *case, other).items():
                assert len(mac[step]) <= len(tasks), (case, step)


@pytest.mark.parametrize(
    ("profile", "gpu"),
    [
        ("adreno-740", "adreno-740"),
        ("apple", "m1"),
        ("intel-igpu", "iris-xe"),
        ("mali", "mali-g610"),
        ("raspberry-pi-5", "pi-5"),
    ],
)
def test_a_profile_gets_the_kernels_of_its_gpu(vendors, profile, gpu):
    held = held_to(LARGE, profile)
    assert held.family == VENDOR_GPUS[gpu].family
    got, wanted = (kernels(vendors, "llama-8b", "ternary", c) for c in (held, VENDOR_GPUS[gpu]))
    assert {step: set(got[step]) for step in got} == {step: set(wanted[step]) for step in wanted}


def faults(vendors, gpu, answer):
    """`answer(task)` stands for the driver."""
    target = vendors.targets.TARGETS[gpu]
    sweep = vendors.sweep.Sweep(
        SimpleNamespace(target=target, caps=VENDOR_GPUS[gpu], counts=answer)
    )
    list(sweep.run(sample=True))
    return sweep.faults


def test_spills_emulation_and_refusals_are_faults(vendors):
    sound = vendors.counts.Counts(1000, 64, 16, 0, 0, 64, 8)

    def refuse(task):
        raise vendors.compiler.Refused("no")

    assert not faults(vendors, "rdna3", lambda _: sound)
    spilling = faults(vendors, "rdna3", lambda _: sound._replace(spills=25))
    assert any("(head): 25 spills" in line for line in spilling)
    assert not any("attention" in line or "mixed" in line for line in spilling)
    assert (
        "dot products" in faults(vendors, "rdna2", lambda _: sound._replace(dot_instructions=0))[0]
    )
    assert "matrix" in faults(vendors, "xe2", lambda _: sound._replace(matrix_instructions=0))[0]
    assert "scratch" in faults(vendors, "rdna3", lambda _: sound._replace(scratch_bytes=512))[0]
    assert len(faults(vendors, "m1", refuse)) > 20


def test_a_gpu_that_is_not_given_its_dot_instruction_is_a_fault(vendors, monkeypatch):
    monkeypatch.setitem(VENDOR_GPUS, "rdna2", VENDOR_GPUS["rdna2"].without("integer_dot"))
    by_popcount = vendors.counts.Counts(1000, 64, 16, 0, 0, 0, 0)
    (fault,) = faults(vendors, "rdna2", lambda _: by_popcount)
    assert "no pipeline uses its dot instruction" in fault


def test_a_renamed_statistic_is_not_read_as_no_spills(vendors):
    counts = vendors.counts.read_counts({"Instructions": 9, "STP Count": 3}, "dp4acc.mixed r0")
    assert (counts.spills, counts.dot_instructions, counts.fits) == (3, 1, False)
    with pytest.raises(click.ClickException, match="renamed"):
        vendors.counts.read_counts({"Instructions": 9, "Spilt": 3}, "")
