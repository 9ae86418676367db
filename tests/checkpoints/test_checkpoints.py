import json
import mmap
import os

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tiny_models import write_llama
from vkq.checkpoints.safetensors.tensor_file import map_tensors, write_tensors
from vkq.errors import InputError, ModelError
from vkq.files import atomic_write
from vkq.models import build_graph, open_checkpoint

UP = "model.layers.1.mlp.up_proj"
INDEX = "model.safetensors.index.json"


def load(folder):
    return build_graph(open_checkpoint(folder))


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, changes):
    """None removes a tensor."""
    path = folder / "model.safetensors"
    tensors = safetensors.numpy.load(path.read_bytes()) | changes
    path.unlink()
    path.write_bytes(safetensors.numpy.save({k: v for k, v in tensors.items() if v is not None}))


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("shard", [False, True])
def test_tensors_equal_torchs_and_are_mapped(tmp_path, dtype, shard):
    files = list(write_llama(tmp_path, dtype=dtype, shard=shard).glob("*.safetensors"))
    assert (len(files) > 1) == shard
    checkpoint = open_checkpoint(tmp_path)
    for file in files:
        for name, tensor in safetensors.torch.load_file(file).items():
            assert tensor.dtype == getattr(torch, dtype)
            if tensor.ndim == 1:
                np.testing.assert_array_equal(checkpoint.vector(name, len(tensor)), tensor.float())
                continue
            matrix = checkpoint.projection(name.removesuffix(".weight"), *tensor.shape).matrix
            np.testing.assert_array_equal(matrix.to_float(), tensor.float())
            owner = matrix.data
            while isinstance(owner, np.ndarray):
                owner = owner.base
            assert isinstance(owner.obj, mmap.mmap)
    checkpoint.require_all_used()


def test_json_may_have_a_bom_and_crlf(folder):
    for path in folder.glob("*.json"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert load(folder).vocabulary == 300
    assert open_checkpoint(str(folder)).tokenizer.stop_ids == {2}


def test_fingerprint_follows_the_weights_and_the_config(folder):
    first = open_checkpoint(folder).fingerprint
    assert open_checkpoint(folder).fingerprint == first
    status = (folder / "model.safetensors").stat()
    edit_tensors(folder, {})
    times = status.st_atime_ns, status.st_mtime_ns
    os.utime(folder / "model.safetensors", ns=times)
    second = open_checkpoint(folder).fingerprint
    edit_tensors(folder, {f"{UP}.weight": np.ones((192, 128), np.float32)})
    os.utime(folder / "model.safetensors", ns=times)
    third = open_checkpoint(folder).fingerprint
    edit_json(folder / "config.json", tie_word_embeddings=True)
    assert len({second, third, open_checkpoint(folder).fingerprint}) == 3


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{UP}.weight": None}, f"{UP}.weight is missing"),
        ({f"{UP}.bias": np.ones(192, np.float32)}, f"{UP}.bias is unused"),
        ({f"{UP}.weight": np.ones((128, 192), np.float32)}, r"\[128, 192\].*\[192, 128\]"),
        ({f"{UP}.weight": np.ones(192, np.float32)}, f"{UP}.weight .* not a matrix"),
        ({f"{UP}.weight": np.ones((192, 128), np.uint16)}, f"{UP}.weight .* U16"),
        ({"model.norm.weight": np.ones(64, np.float32)}, r"norm.weight has shape \[64\]"),
        ({"model.norm.weight": np.full(128, np.nan, np.float32)}, "norm.weight holds NaN"),
    ],
)
def test_a_bad_tensor_is_refused_by_name(folder, changes, message):
    edit_tensors(folder, changes)
    with pytest.raises(ModelError, match=message):
        load(folder)


def test_stored_rope_frequencies_are_not_counted_as_unused(folder):
    edit_tensors(folder, {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(16, np.float32)})
    assert len(load(folder).layers) == 2


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-2], "truncated"),
        (lambda data: b"", "truncated"),
        (lambda data: b"\xff" * 8 + data[8:], "damaged"),
        (lambda data: b"version https://git-lfs.example/spec/v1\nsize 9\n", "git lfs pull"),
    ],
)
def test_a_damaged_file_is_refused_by_name(folder, name, damage, message):
    (folder / name).write_bytes(damage((folder / name).read_bytes()))
    with pytest.raises(ModelError, match=f"{name} .*{message}"):
        load(folder)


@settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.integers(0, 150), st.sampled_from(b'0189-",:[]{}eF \0\xff'))
def test_a_changed_header_byte_is_refused_or_harmless(tmp_path_factory, position, byte):
    arrays = {"a": np.ones((3, 5), np.float32), "b": np.ones(9, np.float16)}
    data = bytearray(safetensors.numpy.save(arrays))
    data[position] = byte
    path = tmp_path_factory.mktemp("fuzz") / "file"
    path.write_bytes(data)
    try:
        tensors, _ = map_tensors(path)
    except ModelError:
        return
    assert sorted(tensor.array().size for tensor in tensors.values()) == [9, 15]


def test_what_is_not_a_model_folder_is_refused(folder, tmp_path):
    for model, message in [
        (tmp_path / "absent", "no such folder"),
        ("./absent", "no such folder"),
        ("x" * 5000, "cannot open"),
        (tmp_path, "no config.json"),
        (folder / "model.safetensors", "give the folder"),
    ]:
        with pytest.raises(ModelError, match=message):
            open_checkpoint(model)
    with pytest.raises(InputError):
        open_checkpoint("")


def test_pickled_weights_are_refused(folder):
    (folder / "model.safetensors").unlink()
    with pytest.raises(ModelError, match="neither model.safetensors"):
        load(folder)
    (folder / "pytorch_model.bin").touch()
    with pytest.raises(ModelError, match="pickled.*safetensors"):
        load(folder)


def test_an_unknown_quantization_is_refused(folder):
    edit_json(folder / "config.json", quantization_config={"quant_method": "hqq"})
    with pytest.raises(ModelError, match="'hqq'"):
        open_checkpoint(folder)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("../moved", "outside"),
        ("..\\moved", "outside"),
        ("{parent}/moved", "outside"),
        ("absent.safetensors", "absent.safetensors is missing"),
    ],
)
def test_shards_must_be_in_the_folder(folder, name, message):
    (folder / "model.safetensors").rename(folder.parent / "moved")
    (folder / INDEX).write_text(json.dumps({"weight_map": {UP: name.format(parent=folder.parent)}}))
    with pytest.raises(ModelError, match=message):
        load(folder)


def test_written_tensors_are_read_by_the_safetensors_package(tmp_path):
    arrays = {
        "bytes": np.arange(3, dtype=np.uint8),
        "strided": np.arange(12, dtype=np.float32).reshape(3, 4).T,
        "halves": np.arange(5, dtype=np.float16),
    }
    with atomic_write(tmp_path / "new" / "file") as file:
        write_tensors(file, arrays, {"key": "value"})
    np.testing.assert_equal(safetensors.numpy.load_file(tmp_path / "new" / "file"), arrays)
    tensors, metadata = map_tensors(tmp_path / "new" / "file")
    assert metadata == {"key": "value"}
    assert all(tensor.array().flags.aligned for tensor in tensors.values())


def test_a_failed_write_leaves_the_old_file_alone(tmp_path):
    (tmp_path / "file").write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), atomic_write(tmp_path / "file") as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


@pytest.mark.parametrize("shard", [False, True])
def test_the_hub_gives_only_the_needed_files_and_only_once(hub, tmp_path, shard):
    hub.folder = write_llama(tmp_path / "repository", shard=shard)
    for name in ("extra.safetensors", "extra.bin", "extra.py"):
        (hub.folder / name).write_text("unneeded")
    assert hub.open("owner/model") == "300 True"
    assert not [path for path in hub.requests if "extra" in path]
    hub.requests.clear()
    assert hub.open("owner/model") == "300 True"
    assert hub.requests == []


def test_an_unsupported_model_is_refused_before_its_weights_are_downloaded(hub):
    edit_json(hub.folder / "config.json", model_type="mamba")
    assert "'mamba' is not supported" in hub.open("owner/model")
    assert not [path for path in hub.requests if path.endswith(".safetensors")]


def test_hub_failures_name_their_cure(hub):
    assert "check the spelling" in hub.open("owner/typo")
    assert "accept its terms" in hub.open("owner/gated")
    assert "status 403: check the name" in hub.open("owner/forbidden")
    assert "is not cached" in hub.open("owner/model", HF_HUB_OFFLINE="1")
    (hub.folder / "model.safetensors").rename(hub.folder / "pytorch_model.bin")
    assert "pickled" in hub.open("owner/model")
    assert "control character" in hub.open("owner/model:\x1b[2J.gguf")
    hub.shutdown()
    hub.server_close()
    assert "the network" in hub.open("owner/other")
