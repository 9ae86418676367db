"""The GPUs that Mesa compiles for, and how to make each of its drivers believe in one."""

from dataclasses import dataclass


@dataclass(frozen=True)
class MesaDriver:
    manifest: str  # as in NAME_icd.json
    shim: str  # the kernel driver that is imitated
    variable: str  # that tells the shim which GPU to be
    architecture: str = "amd64"  # Debian builds the shims of some drivers only for arm64


RADV = MesaDriver("radeon", "amdgpu", "AMDGPU_GPU_ID")
ANV = MesaDriver("intel", "i915", "I915_PCI_ID")
TURNIP = MesaDriver("freedreno", "freedreno", "FD_GPU_ID")
HONEYKRISP = MesaDriver("asahi", "asahi", "ASAHI_GPU_ID")
PANVK = MesaDriver("panfrost", "panfrost", "PAN_GPU_ID", "arm64")
V3DV = MesaDriver("broadcom", "v3d", "V3D_GPU_ID", "arm64")


@dataclass(frozen=True)
class Target:
    title: str
    driver: MesaDriver
    gpu: str  # as the shim names it
    is_small: bool = False  # only binary and ternary decode must fit its registers
    has_dot: bool = True  # an instruction for it
    on_request: bool = False  # its compiler is slow, or needs qemu


TARGETS = {
    "rdna2": Target("RDNA2", RADV, "navi21"),
    "rdna3": Target("RDNA3", RADV, "navi31"),
    "rdna4": Target("RDNA4", RADV, "gfx1201"),
    "vega": Target("Vega", RADV, "renoir", has_dot=False),
    "iris-xe": Target("Iris Xe", ANV, "9a49"),
    "arc": Target("Arc A770", ANV, "56a0"),
    "xe2": Target("Xe2", ANV, "64a0"),
    "adreno-618": Target("Adreno 618", TURNIP, "618", is_small=True, has_dot=False),
    "adreno-740": Target("Adreno 740", TURNIP, "740"),
    "adreno-830": Target("Adreno 830", TURNIP, "830"),
    "m1": Target("Apple M1", HONEYKRISP, "", has_dot=False),
    "hd-620": Target("HD 620", ANV, "5916", is_small=True, has_dot=False, on_request=True),
    "mali-g610": Target("Mali-G610", PANVK, "a867", is_small=True, on_request=True),
    "pi-5": Target("Raspberry Pi 5", V3DV, "71", is_small=True, on_request=True),
}
USUAL = [name for name, target in TARGETS.items() if not target.on_request]
