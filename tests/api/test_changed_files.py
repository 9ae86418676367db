"""A model's files are overwritten, cut or edited: the answers are right, or an error says so."""

import json
import os
import shutil

import numpy as np
import pytest
from click.testing import CliRunner

import vkq
from environment import DATA
from gguf_files import convert
from matrices import relative_error
from tiny_formats import write_case
from tiny_models import write_llama
from vkq.backends.numpy import runner
from vkq.cli import main
from vkq.models import open_checkpoint
from vkq.quantize import comparison

IDS = [5, 6, 7]
SMALL = {"num_hidden_layers": 1, "tokenizer": False}


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VKQ_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def folder(tmp_path):
    return write_llama(tmp_path / "model", **SMALL)


def overwrite(path):
    """Writes NaN in place. Cutting the file would end the tests with a signal, not a failure."""
    with path.open("r+b") as file:
        file.write(b"\xff" * path.stat().st_size)


def edit_in_secret(path):
    """Changes the last weight, and keeps the file's size and time."""
    before, data = path.stat(), bytearray(path.read_bytes())
    data[-1] ^= 0x80
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # the clock of files is coarse
        path.write_bytes(data)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def as_kind(kind, folder):
    if kind == "saved":
        return shutil.copytree(DATA / "saved-v1", folder.with_name("saved"))
    if kind in ("F16", "Q4_0"):
        return convert(folder, kind).write(folder.with_name("model.gguf"))
    return folder


@pytest.mark.parametrize(
    ("kind", "options", "cache_mb"),
    [
        *((kind, {}, mb) for kind in ("floats", "F16", "Q4_0", "saved") for mb in ("0", "64")),
        ("floats", {"bits": 4.5}, "0"),
        ("floats", {"backend": "vulkan"}, ""),
        ("floats", {"backend": "cuda"}, ""),
    ],
)
def test_a_loaded_model_never_reads_its_files_again(
    folder, tmp_path, monkeypatch, cuda_by_name, kind, options, cache_mb
):
    monkeypatch.setenv("VKQ_NUMPY_CACHE_MB", cache_mb)
    path = as_kind(kind, folder)
    with vkq.load(path, **options | {"backend": "numpy"}, context=64) as model:
        wanted = model.logits(IDS)
    with vkq.load(path, **{"backend": "numpy"} | options, context=64) as model:
        for file in *tmp_path.rglob("*.safetensors"), *tmp_path.glob("*.gguf"):
            overwrite(file)
        assert relative_error(model.logits(IDS), wanted) < (0.01 if "backend" in options else 1e-6)


def test_weights_too_large_to_copy_run_from_their_files_with_a_warning(folder, monkeypatch, caplog):
    monkeypatch.setattr(runner, "free_on_host", lambda: 1)
    with vkq.load(folder, backend="numpy") as model:
        assert np.isfinite(model.logits(IDS)).all()
    assert "do not change those" in caplog.text


@pytest.mark.parametrize("kind", ["floats", "F16"])
def test_a_file_that_is_cut_as_it_loads_is_named(folder, kind):
    path = as_kind(kind, folder)
    file = path if path.is_file() else path / "model.safetensors"
    with pytest.raises(vkq.Error, match=f"{file.name} changed while"):
        vkq.load(path, backend="numpy", bits=4.5, progress=lambda *_: os.truncate(file, 0))


@pytest.mark.parametrize("stage", ["differences", "divergence"])
def test_a_file_that_changes_during_a_comparison_is_named(tmp_path, monkeypatch, stage):
    first, second = (shutil.copytree(DATA / "saved-v1", tmp_path / name) for name in "ab")
    work = getattr(comparison, stage)

    def edit_and_work(*arguments):
        edit_in_secret(second / "model.safetensors")
        return work(*arguments)

    monkeypatch.setattr(comparison, stage, edit_and_work)
    line = ["compare", str(first), str(second), "--text", "-", "-c", "16", "--backend", "numpy"]
    result = CliRunner().invoke(main, line, "#" * 20)
    assert f"{second / 'model.safetensors'} changed while" in result.stderr and not result.stdout


def test_a_file_that_is_replaced_as_it_loads_gives_the_old_answers(folder):
    def replace(done, total):
        (folder / "new").touch()
        (folder / "new").replace(folder / "model.safetensors")

    twin = shutil.copytree(folder, folder.with_name("twin"))
    with (
        vkq.load(folder, backend="numpy", bits=4.5, progress=replace) as model,
        vkq.load(twin, backend="numpy", bits=4.5) as old,
    ):
        assert np.array_equal(model.logits(IDS), old.logits(IDS))


@pytest.mark.parametrize("kind", ["floats", "F16"])
def test_an_edit_that_keeps_size_and_time_is_not_served_from_the_cache(folder, tmp_path, kind):
    path, copies = as_kind(kind, folder), []
    for _ in range(2):
        vkq.load(path, backend="numpy", head_bits=8).close()
        copies += (tmp_path / "cache" / "quantized").iterdir()
        edit_in_secret(path if path.is_file() else path / "model.safetensors")
    assert len(copies) == len(set(copies)) == 2


def test_a_quantizing_tools_own_settings_are_in_the_fingerprint(tmp_path):
    stored, twin = write_case(tmp_path, "gptq2")
    settings = json.loads((stored / "config.json").read_text())["quantization_config"]
    (twin / "config.json").replace(stored / "config.json")
    found = set()
    for form in "gptq", "gptq_v2":
        text = json.dumps(settings | {"checkpoint_format": form})
        (stored / "quantize_config.json").write_text(text)
        found.add(open_checkpoint(stored).fingerprint)
    assert len(found) == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{\n"a": 1,\n}', "trailing comma in line 2"),
        ('{"a": [1, ], "b": 2}', "trailing comma in line 1"),
        ('{"a": [1, 2],\n"b": True}', "correct line 2, column 6"),
        ('{"a": 1, "b', "truncated"),
        ("<html>", "damaged"),
    ],
)
def test_a_typing_error_is_told_from_a_bad_download(tmp_path, text, message):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(vkq.Error, match=message):
        open_checkpoint(tmp_path)
