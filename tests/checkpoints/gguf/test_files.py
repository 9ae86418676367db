import contextlib
import struct
import tracemalloc
from pathlib import Path

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gguf_blocks import Stored, encode
from gguf_files import tensors_of, write_gguf
from vkq.checkpoints.gguf import header
from vkq.checkpoints.gguf.header import parse_header
from vkq.checkpoints.gguf.matrices import read_matrix, read_vector
from vkq.checkpoints.gguf.parts import Part
from vkq.checkpoints.gguf.tensors import locate_tensors
from vkq.errors import ModelError
from vkq.models import open_checkpoint

PATH = Path("model.gguf")
WEIGHTS = np.random.default_rng(0).normal(size=(16, 256))
VECTOR = encode(np.arange(8), "F32")
EXTREMES = [0, 1, 2, 8, 9, 42, 255, 2**22, 2**31, 2**32 - 1, 2**40, 2**63, 2**64 - 1]


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    """A small file, mostly header, whose last byte belongs to a tensor."""
    metadata = {"a": 1, "b": 0.5, "c": True, "words": ["x", "é"], "nested": [[1, 2], [3]]}
    tensors = {kind: encode(WEIGHTS[:4], kind) for kind in ("I2_S", "Q2_0", "Q4_K", "IQ4_NL")}
    path = tmp_path_factory.mktemp("sample") / PATH
    return write_gguf(
        path, metadata | {"general.alignment": 16}, tensors | {"v": VECTOR}
    ).read_bytes()


def read_all(data):
    parsed = parse_header(bytes(data), PATH)
    part = Part(PATH, parsed, np.frombuffer(bytes(data), np.uint8)[parsed.data_start :], None)
    tensors = locate_tensors([part]).values()
    assert sum(len(tensor.data) for tensor in tensors) <= len(data)
    return [(read_vector if len(t.shape) == 1 else read_matrix)(t) for t in tensors]


def start(tensors=0, keys=0, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys)


def text(value):
    return struct.pack("<Q", len(value)) + value


def entry(name, shape, type_id=0, offset=0):
    return text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, type_id, offset)


_Type = gguf.GGUFValueType
_SCALARS = {
    _Type.STRING: st.text("a é天👩\0\n", min_size=1),
    _Type.BOOL: st.booleans(),
    _Type.FLOAT32: st.floats(width=32, allow_nan=False),
    _Type.FLOAT64: st.floats(allow_nan=False),
} | {
    _Type[name.upper()]: st.integers(np.iinfo(name).min, np.iinfo(name).max)
    for name in (f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
}
_VALUES = st.one_of(
    st.tuples(st.just(kind), value | st.lists(value, min_size=1, max_size=4))
    for kind, value in _SCALARS.items()
)


@given(st.dictionaries(st.text("abc._", min_size=1), _VALUES, max_size=8))
def test_metadata_is_read_as_the_gguf_package_wrote_it(tmp_path_factory, metadata):
    path = tmp_path_factory.getbasetemp() / "metadata.gguf"
    writer = gguf.GGUFWriter(path, "llama")
    for key, (kind, value) in metadata.items():
        writer.add_key_value(key, value, *((_Type.ARRAY, kind) if type(value) is list else [kind]))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    expected = {key: value for key, (_, value) in metadata.items()}
    found = parse_header(path.read_bytes(), path).metadata
    assert found == expected | {"general.architecture": "llama"}


def test_a_file_cut_anywhere_is_called_damaged(sample):
    assert len(read_all(sample)) == 5
    assert parse_header(sample, PATH).metadata["nested"] == [[1, 2], [3]]
    for length in range(len(sample)):
        with pytest.raises(ModelError, match="damaged or truncated"):
            read_all(sample[:length])


@settings(max_examples=500)
@given(st.data())
def test_a_corrupted_header_is_read_or_refused(sample, data):
    numbers = st.sampled_from(EXTREMES).map(lambda n: n.to_bytes(8, "little"))
    patches = numbers | numbers.map(lambda n: n[:4]) | st.binary(min_size=1, max_size=3)
    places = st.integers(0, parse_header(sample, PATH).data_start)
    edits = st.lists(st.tuples(places, patches, st.booleans()), min_size=1, max_size=3)
    corrupted = bytearray(sample)
    for at, patch, shifts in data.draw(edits):
        corrupted[at : at if shifts else at + len(patch)] = patch
    with contextlib.suppress(ModelError):
        read_all(corrupted)


def test_no_number_in_a_header_makes_a_large_allocation(sample):
    read_all(sample)  # the imports
    tracemalloc.start()
    try:
        for at in range(parse_header(sample, PATH).data_start):
            for number in struct.pack("<I", 2**21), struct.pack("<I", 2**32 - 1):
                with contextlib.suppress(ModelError):
                    read_all(sample[:at] + number + sample[at + 4 :])
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


@settings(max_examples=300)
@given(st.integers(0, 3), st.integers(0, 3), st.binary(max_size=200))
def test_noise_is_read_or_refused(tensors, keys, noise):
    with contextlib.suppress(ModelError):
        read_all(start(tensors, keys) + text(b"name") + noise)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"<!DOCTYPE html>", "not a GGUF file"),
        (start(version=1), "version 1 of GGUF"),
        (start(version=3 << 24), "big-endian"),
        (start(keys=2**60), "lists more than"),
        (start(keys=1) + text(b"a") + struct.pack("<I", 13), "unknown type 13"),
        (start(keys=1) + text(b"a\x1b[2J"), "unreadable name"),
        (start(keys=2) + (text(b"a") + bytes(5)) * 2, "key a appears twice"),
        (start(keys=1) + text(b"a") + b"\x09\0\0\0" + struct.pack("<IQ", 9, 1) * 5000, "nested"),
        (start(keys=1) + text(b"general.alignment") + bytes(5), "power of two"),
        (start(1) + entry(b"w", [1] * 5), "5 dimensions"),
        (start(1) + entry(b"w", [0, 2**63]), "w is empty"),
        (start(1) + entry(b"w", [2**62, 4]) + bytes(99), "w runs past the end"),
        (start(1) + entry(b"w", [33], type_id=2) + bytes(99), "not whole blocks of Q4_0"),
        (start(1) + entry(b"w", [1], offset=4) + bytes(99), "w is misplaced"),
        (start(2) + entry(b"a", [8]) + entry(b"b", [8]) + bytes(99), "overlaps"),
        (start(2) + entry(b"w", [8]) + entry(b"w", [8], offset=32) + bytes(99), "appears twice"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_wrong_with_a_header_is_named(data, message):
    with pytest.raises(ModelError, match=message):
        read_all(data)


def test_a_length_that_fits_a_huge_file_is_still_bounded(monkeypatch):
    monkeypatch.setattr(header, "MAX_BYTES", 1 << 20)
    with pytest.raises(ModelError, match="runs past 1 MiB"):
        read_all(start(keys=1) + text(b"a") + struct.pack("<I", 8) + text(bytes(2 << 20)))


@pytest.mark.parametrize("type_id", [200, 4, gguf.GGMLQuantizationType.I32])
def test_an_unknown_type_is_named_and_not_called_damage(tmp_path, type_id):
    odd = Stored(type_id, np.zeros(2048, np.uint8), np.zeros((4, 128)))
    with pytest.raises(ModelError, match=f"tensor w has the unsupported type {type_id:d}") as error:
        tensors_of(write_gguf(tmp_path / PATH, {}, {"w": odd, "v": VECTOR}))
    assert "damaged" not in str(error.value)


@pytest.mark.parametrize(("kind", "size"), [("Q2_0", 64), ("Q2_0/128", 128)])
@pytest.mark.parametrize("after", [{}, {"v": VECTOR}])
def test_the_layout_of_q2_0_is_inferred_from_the_offsets(tmp_path, kind, size, after):
    tiny = encode(WEIGHTS[:1, :128], kind)  # takes 64 bytes in either
    tensors = {"tiny": tiny, "w": encode(WEIGHTS, kind)} | after
    found = tensors_of(write_gguf(tmp_path / PATH, {}, tensors))
    assert found["tiny"].type.block_weights == found["w"].type.block_weights == size


def test_q2_0_is_refused_unless_one_layout_fits(tmp_path):
    mixed = {"a": encode(WEIGHTS, "Q2_0"), "b": encode(WEIGHTS, "Q2_0/128"), "v": VECTOR}
    with pytest.raises(ModelError, match="fit neither"):
        tensors_of(write_gguf(tmp_path / "mixed.gguf", {}, mixed))
    with pytest.raises(ModelError, match="fit both"):
        tensors_of(write_gguf(tmp_path / PATH, {}, {"w": encode(WEIGHTS[:1, :128], "Q2_0")}))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "no such file"),
        (b"", "it is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_what_a_failed_download_leaves(tmp_path, content, message):
    if content is not None:
        (tmp_path / PATH).write_bytes(content)
    with pytest.raises(ModelError, match=message):
        open_checkpoint(tmp_path / PATH)


def test_a_folder_opens_its_one_gguf_and_lists_several(tmp_path):
    for name in PATH, "mmproj-F16.gguf", "config.json":
        (tmp_path / name).touch()
    with pytest.raises(ModelError, match=r"model\.gguf.*it is empty"):
        open_checkpoint(tmp_path)
    (tmp_path / "other.gguf").touch()
    with pytest.raises(ModelError, match=r"Give one of:\n.*model\.gguf\n.*other\.gguf$"):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize("name", ["", "../a.gguf", "/a.gguf", "a\\..\\..\\b.gguf"])
def test_a_hub_file_is_a_gguf_inside_its_repository(name):
    with pytest.raises(ModelError, match="not the name of a GGUF file"):
        open_checkpoint(f"owner/repo:{name}")
