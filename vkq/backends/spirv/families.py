"""What each family of GPUs is like, as far as Vulkan doesn't say and the kernels depend on it.

The figures come from Mesa's compilers, by `make vendors`, and not from running on these GPUs.
"""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class GpuFamily:
    name: str
    subgroup: int = 32  # the size to ask for, where there is a choice
    registers: int = 256  # of 32 bits, that a thread can have in such a subgroup
    workgroup_registers: int = 0  # that a workgroup's threads share; or 0, if tiles ignore that
    token_units: int = 8  # matrices of tokens whose sums a subgroup can hold, for two of rows
    signed_dot: bool = False  # its dot instruction cannot take one signed and one unsigned operand
    popcount_planes: int = 0  # it has no dot instruction, and popcount is cheaper up to this width
    unrolls_late: bool = False  # after it has moved the arrays that loops index to memory
    rounds_to_nearest: bool = True  # as it adds floats. Vulkan also allows rounding towards zero.

    @property
    def has_few_registers(self) -> bool:
        return self.registers < 256

    def in_subgroups_of(self, size: int) -> "GpuFamily":
        """A wider subgroup spreads the same registers over more threads."""
        registers = self.registers * self.subgroup // max(size, self.subgroup)
        return replace(self, subgroup=size, registers=registers)


GENERAL = GpuFamily("NVIDIA or a CPU")  # the tiles were timed on this one
RDNA3 = GpuFamily("AMD from RDNA3", workgroup_registers=64 << 10, token_units=4)
RDNA2 = replace(RDNA3, name="AMD RDNA2", signed_dot=True)
GCN = replace(RDNA3, name="AMD before RDNA2", popcount_planes=3)
XE2 = GpuFamily("Intel from Xe2", subgroup=16, registers=128, token_units=1)
XE = GpuFamily("Intel Xe and Arc", subgroup=8, registers=128, token_units=1)
GEN9 = replace(XE, name="Intel before Xe", popcount_planes=2)
APPLE = GpuFamily("Apple", registers=128, workgroup_registers=48 << 10, popcount_planes=4)
UNKNOWN = GpuFamily("an unknown GPU", registers=128, rounds_to_nearest=False)
ADRENO = GpuFamily("Adreno with dot instructions", 64, 192, 48 << 10, rounds_to_nearest=False)
OLD_ADRENO = GpuFamily(
    "Adreno without them", 64, 96, 24 << 10, popcount_planes=2, rounds_to_nearest=False
)
MALI = GpuFamily("Mali", 16, 64, signed_dot=True, rounds_to_nearest=False)
VIDEOCORE = GpuFamily("VideoCore", 16, 64, unrolls_late=True, rounds_to_nearest=False)
