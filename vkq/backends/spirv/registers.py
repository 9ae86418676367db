"""Fits a matmul's threads to a GPU's registers: how many weights they hold, and how many they are.

The estimates are fitted to what Mesa's compilers report. `make vendors` checks them.
"""

from vkq.backends.spirv.families import GpuFamily
from vkq.weights.format import MIXED, Format

_WORKING = 48  # registers for addresses, activations and unpacked codes
_FOR_A_TOKEN = 6


def weights_in_flight(name: str, form: Format, tokens: int, family: GpuFamily) -> dict[str, int]:
    """The constants for a thread that multiplies a pair of rows by so many tokens."""
    if not family.has_few_registers:
        return {}
    spare = family.registers - _WORKING - _FOR_A_TOKEN * (tokens - 1)
    held = _pair_registers(form)
    by_word = held > spare + 4 or (tokens > 2 and form.stored_planes > 2)
    if by_word and not name.endswith("popcount") and not form.high_bits:
        late = tokens > 4 or held // 2 > spare
        return {"BY_WORD": True} | ({"LOADS_EARLY": False} if late else {})
    # A long input takes many passes to quantize, whose loads crowd out the first weights.
    is_crowded = name.startswith("decode_fused") and form.blocks > 64
    return {"LOADS_EARLY": False} if 2 * held >= spare or is_crowded else {}


def decode_threads(form: Format, family: GpuFamily, most: int) -> int:
    """The largest workgroup, up to `most`, whose threads get the registers that they need."""
    needed = min(family.registers, _WORKING + 16 + 2 * _pair_registers(form))
    return threads_with(needed, family, most)


def threads_with(registers: int, family: GpuFamily, most: int) -> int:
    if not family.workgroup_registers:
        return most
    return min(most, 1 << (family.workgroup_registers // registers).bit_length() - 1)


def _pair_registers(form: Format) -> int:
    """What one block of two rows takes."""
    planes = form.stored_planes * form.strip_bytes // 4 + form.high_words
    tables = (form.scale_halves + 1) // 2 * (1 + form.offsets)
    return 2 * (planes + tables) + 8 * (form.mode == MIXED)
