"""The bit map of a block type: where each bit of the layout on a device lies in the file.

blocks.py only moves bits about, so the map is found by running it on a few probes. In probe k,
each bit of the file is bit k of its own number.
"""

from functools import cache

import numpy as np

from vkq.checkpoints.gguf.blocks import Fields
from vkq.checkpoints.gguf.tensor_types import BlockType
from vkq.weights.bits import to_planes
from vkq.weights.format import SUPER_COLUMNS, Format, Scales, Spare
from vkq.weights.modes import BINARY, bipolar
from vkq.weights.raw import INVERTED, NO_BIT, Packing


@cache
def packing_of(kind: BlockType, width: int) -> Packing:
    form = _unit_format(kind, width)
    unit_bytes = form.columns // kind.block_weights * kind.block_bytes
    numbers = np.arange(1, 8 * unit_bytes + 1)  # from 1, so that 0 stands for no bit
    powers = np.arange(int(numbers[-1]).bit_length())
    probes = np.vstack([0 * numbers, numbers >> powers[:, None] & 1]).astype(np.uint8)
    blocks = np.packbits(probes, axis=1, bitorder="little").reshape(-1, kind.block_bytes)
    maps = {}
    for name, bits in _laid_out(kind, form, kind.fields(blocks), len(probes)).items():
        found = np.tensordot(1 << powers, bits[1:] ^ bits[0], 1)
        entries = np.where(found, found - 1, NO_BIT) + INVERTED * bits[0].astype(np.int64)
        maps[name] = entries.astype(np.uint32)
    grid = kind.grid() if kind.grid else None
    return Packing(kind.name, form, unit_bytes, maps, grid)


def _unit_format(kind: BlockType, width: int) -> Format:
    mode, grid = kind.mode, kind.grid() if kind.grid else None
    code_planes = 4 if kind.table else 0
    if grid is not None:
        code_planes = 8 // grid.shape[1] + kind.signed
    return Format(
        columns=SUPER_COLUMNS if kind.block_weights > width else width,
        width=width,
        group=kind.group,
        mode=mode.id,
        min_planes=mode.planes,
        max_planes=mode.planes,
        scales=kind.scales,
        offsets=kind.offsets,
        center=kind.center,
        all_bipolar=mode.step == 2,
        scale_shift=kind.shift + (mode.step == 2),
        sub_bits=kind.sub.bits,
        sub_step=kind.sub.step,
        sub_zero=kind.sub.zero,
        code_planes=code_planes,
        table=kind.table_codes,
        grid_columns=0 if grid is None else grid.shape[1],
        grid_entries=0 if grid is None else len(grid),
        index_bits=kind.index_bits,
        spare_bits=kind.spare,
    )


def _laid_out(kind: BlockType, form: Format, fields: Fields, units: int) -> dict[str, np.ndarray]:
    """Each part's bits, as [units, chunks, bits]."""

    def by_block(values: np.ndarray, count: int) -> np.ndarray:
        """The low `count` bits of each value, as [units, blocks, bits]."""
        return (values[..., None] >> np.arange(count) & 1).reshape(units, form.blocks, -1)

    planes = _planes(kind, form, fields).reshape(units, -1, form.width // 32)
    parts = {"planes": by_block(planes, 32).reshape(units, -1, form.width)}
    if form.scales == Scales.HALF:
        halves = np.repeat(fields.halves, max(kind.block_weights // form.width, 1), axis=0)
        pairs = np.hsplit(halves, 1 + form.offsets)
        return parts | {
            n: by_block(p, 8) for n, p in zip(("scales", "offsets"), pairs, strict=False)
        }
    record = [np.zeros((units, form.blocks, 0), int)]
    if form.spare_bits != Spare.SUB_SCALE:
        record += [by_block(table, form.sub_bits or 8) for table in fields.subs]
    if form.index_bits:
        record.append(by_block(fields.indices() >> 8, form.index_bits))
    bits = np.concatenate(record, 2)
    if form.scale_halves:
        parts["scales"] = np.pad(
            bits, ((0, 0), (0, 0), (0, 16 * form.scale_halves - bits.shape[2]))
        )
    if form.scales == Scales.TWO_LEVEL:
        parts["offsets"] = by_block(fields.halves, 8).reshape(units, 1, -1)
    return parts


def _planes(kind: BlockType, form: Format, fields: Fields) -> np.ndarray:
    """The stored planes, as uint32 [blocks, planes, 1, words]."""
    if not form.grid_columns:
        mode = bipolar(form.code_planes) if kind.table else kind.mode
        return to_planes(fields.codes().reshape(-1, 1, form.width), mode)
    indices = fields.indices()
    words = (indices & 255).astype(np.uint8).view("<u4")
    planes = [
        words.reshape(-1, form.width // 32, 8 // form.grid_columns).swapaxes(1, 2)[:, :, None]
    ]
    if kind.signed:
        signs = fields.codes().copy()
        if form.spare_bits == Spare.INDEX:
            signs[:, 7::8] = indices >> 8
        if form.spare_bits == Spare.SUB_SCALE:
            signs[:, 7::8] = (fields.subs[0][..., None] >> np.arange(4) & 1).reshape(len(signs), -1)
        planes.append(to_planes(signs.reshape(-1, 1, form.width), BINARY))
    return np.concatenate(planes, 1)
