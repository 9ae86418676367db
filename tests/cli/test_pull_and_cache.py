"""`vkq pull` against a stand-in for the hub, and `vkq cache`."""

import json
import os
import shutil

import pytest
from tokenizers import Tokenizer

from commands import result_of, vkq
from fake_hub import FakeHub, folder, hub, pristine  # noqa: F401 (fixtures)
from gguf_files import convert
from tiny_formats import write_case
from vkq.files import lock_path, locked

# ruff: noqa: F811 (a fixture's name is also an argument's)

KEY = "0" * 32


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VKQ_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def listed():
    return [(e["model"], e["kind"], e["details"]) for e in result_of("cache list")["entries"]]


def test_pull_gets_one_type_which_then_opens_offline_and_is_listed(hub, pristine, tmp_path):
    hub.folder = tmp_path / "repository"
    (hub.folder / "Q4_0").mkdir(parents=True)
    convert(pristine, "Q4_0").write(hub.folder / "Q4_0" / "m-Q4_0.gguf", split_max_tensors=8)
    for name in "m-Q8_0.gguf", "mmproj-Q4_0.gguf", "config.json":
        (hub.folder / name).write_text("unneeded")
    parts = sorted((hub.folder / "Q4_0").iterdir())

    (pulled,) = hub.commands("pull hf.co/owner/model:q4_0 --json")
    name = f"owner/model:Q4_0/{parts[0].name}"
    assert json.loads(pulled)["model"] == name
    assert {path.rpartition("/")[2] for path in hub.requests if "/resolve/" in path} == {
        part.name for part in parts
    }

    hub.requests.clear()
    inspected, stored, cleared = hub.commands(
        "inspect owner/model:Q4_0 --head-bits 2",
        "cache list --json",
        "cache clear owner/model:Q4_0",
    )
    assert "Architecture: llama" in inspected
    assert hub.requests == []
    download, quantized = json.loads(stored)["entries"]
    assert (download["model"], download["bytes"]) == (name, sum(p.stat().st_size for p in parts))
    assert (quantized["model"], quantized["details"]) == (name, "--head-bits 2")
    assert "Downloads stay" in cleared
    assert [os.path.exists(e["paths"][0]) for e in (download, quantized)] == [True, False]  # noqa: PTH110

    # What happens to be cached does not choose.
    (several,) = hub.commands("inspect owner/model", HF_HUB_OFFLINE="1")
    assert several.endswith(f"Give one of:\n  {name}\n  owner/model:m-Q8_0.gguf\n")


def test_pull_follows_revisions_and_updates(hub, pristine, tmp_path, monkeypatch):
    main, dev, typo, typed = hub.commands(
        *(f"pull owner/model{end}" for end in ("", "@dev", "@typo", ":Q4_0"))
    )
    assert main.strip().endswith(FakeHub.COMMITS["main"])
    assert dev.strip().endswith(FakeHub.COMMITS["dev"])
    assert "has no revision typo" in typo
    assert "has no GGUF model" in typed

    hub.folder = tmp_path / "newer"
    hub.folder.mkdir()
    convert(pristine, "Q4_0").write(hub.folder / "only.gguf")
    monkeypatch.setitem(FakeHub.COMMITS, "main", "c" * 40)
    before, _, after = hub.commands(
        "inspect owner/model", "pull owner/model", "inspect owner/model"
    )
    assert "Blocks: 32.00 bits" in before
    assert "Blocks: 4.50 bits" in after


def test_an_autogptq_repository_with_no_tokenizer_json_opens(hub, tmp_path):
    stored, twin = write_case(tmp_path, "gptq4-group256")
    settings = json.loads((stored / "config.json").read_text())["quantization_config"]
    (stored / "quantize_config.json").write_text(json.dumps(settings))
    (twin / "config.json").replace(stored / "config.json")
    (stored / "model.safetensors").rename(stored / "gptq_model-4bit-256g.safetensors")
    Tokenizer.from_file(str(stored / "tokenizer.json")).model.save(str(stored))
    for name in "tokenizer.json", "tokenizer_config.json":
        (stored / name).unlink()
    hub.folder = stored
    assert hub.open("owner/model") == "300 True"
    hub.requests.clear()
    assert (hub.open("owner/model"), hub.requests) == ("300 True", [])


def test_prune_removes_only_what_nothing_would_use(folder, pristine, cache, tmp_path):
    moved = shutil.copytree(pristine, tmp_path / "moved")
    for model in folder, moved:
        result_of("inspect --head-bits 4", model)
    shutil.rmtree(moved)
    damaged, killed, running = (
        cache / "quantized" / name
        for name in (f"{KEY}.safetensors", f".a.{KEY}.partial", f".b.{KEY}.partial")
    )
    for path in damaged, killed, running:
        path.write_text("litter")
    os.utime(killed, (0, 0))

    assert len(result_of("cache prune")["entries"]) == 3
    assert listed() == [(str(folder), "quantized", "--head-bits 4"), (None, "unfinished", "recent")]


def test_prune_tells_a_killed_run_from_a_slow_one_by_its_lock(cache):
    killed, slow = (cache / "cuda" / f".{name}.{KEY}.partial" for name in "ab")
    with locked(slow):
        for path in killed, lock_path(killed), slow:
            path.touch()
        os.utime(slow, (0, 0))
        result_of("cache prune")
        assert set(slow.parent.iterdir()) == {slow, lock_path(slow)}


def test_a_changed_model_replaces_its_old_copies(folder):
    for bits in 2, 4:
        result_of(f"inspect --head-bits {bits}", folder)
    assert len(listed()) == 2
    os.utime(folder / "model.safetensors", (0, 0))
    result_of("inspect --head-bits 4", folder)
    assert listed() == [(str(folder), "quantized", "--head-bits 4")]


def test_clear_leaves_what_vkq_did_not_write(folder, cache):
    assert vkq("cache list").output == "Stored: nothing\n"
    result_of("run --raw -n 1 --head-bits 4 --backend vulkan", folder, "the")
    assert {kind for _, kind, _ in listed()} == {"quantized", "kernels"}
    assert "nothing is stored for" in vkq("cache clear owner/other").output
    others = {cache / "notes.txt", cache / "quantized" / "mine.safetensors"}
    for path in others:
        path.write_text("mine")
    assert result_of("cache clear")["bytes"] > 0
    assert {path for path in cache.rglob("*") if path.is_file()} == others
