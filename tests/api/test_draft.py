"""`draft`, as a user gives it."""

import json

import pytest

import vkq
from commands import result_of
from commands import vkq as command
from gguf_files import convert
from running import IDS
from serving import serving
from tiny_drafters import as_gguf, write_with_mtp
from tiny_models import write_llama
from vkq.api.loader import Loader
from vkq.api.options import Options
from vkq.backends.base import Sampling
from vkq.backends.numpy.backend import NumpyBackend
from vkq.errors import DeviceMemoryError, InputError, ModelError
from vkq.quantize import describe


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return write_with_mtp(tmp_path_factory.mktemp("qwen"), 0.0)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("llama"))


def generate(model, temperature=1.0, **options):
    with vkq.load(model, backend="numpy", **options) as loaded:
        text = "".join(loaded.generate(IDS[:20], max_tokens=41, seed=6, temperature=temperature))
        return text, loaded.statistics


def share(statistics):
    assert statistics.drafted_tokens > 15
    return statistics.accepted_tokens / statistics.drafted_tokens


def test_a_seed_gives_one_text_with_any_drafter(qwen, llama):
    text, plain = generate(qwen, draft="none")
    assert plain.drafted_tokens == 0 and plain.generated_tokens == 41
    for draft, least, most in ("mtp", 0.85, 1), (qwen, 0.7, 1), (llama, 0, 0.4):
        own, statistics = generate(qwen, draft=draft)
        assert own == text and least <= share(statistics) <= most


def test_a_seed_repeats_its_text_with_a_head_that_is_quantized_as_its_model_is(tmp_path):
    folder = write_with_mtp(tmp_path, 0.06)
    with vkq.load(folder, backend="numpy", bits=4.5, draft="mtp") as model:
        assert describe(model._engine.runner._graph.drafter.graph)[0] <= 4.5
        runs = set()
        for _ in range(3):
            text = "".join(model.generate(IDS[:3], max_tokens=100, seed=5, temperature=1))
            runs.add((text, model.statistics.drafted_tokens, share(model.statistics)))
    assert len(runs) == 1 and 0.1 < runs.pop()[2] < 0.9


def test_lookup_drafts_for_a_model_with_recurrent_state(qwen):
    def loop(draft):
        with vkq.load(qwen, backend="numpy", draft=draft) as model:
            text = "".join(model.generate(IDS[:5] * 9, max_tokens=200, temperature=0))
            return text, model.statistics.accepted_tokens

    (text, accepted), plain = loop("lookup"), loop("none")
    assert plain == (text, 0) and accepted > 5


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "qwen3_5_moe_text"])
def test_the_head_of_a_gguf_file_is_its_last_block(model_type, tmp_path):
    folder = write_with_mtp(tmp_path, 0.0, model_type, tokenizer=False)
    file = as_gguf(folder).write(tmp_path / "model.gguf")
    for model in file, folder:
        loader = Loader(model, Options(backend="numpy", draft="mtp"))
        engine = loader.start()
        request = engine.request(IDS[:20], Sampling(), 40, speculate=True, repeatable=True)
        list(engine.stream(request))
        loader.close()
        assert request.accepted >= max(request.drafted - 3, 19)


def test_a_draft_models_tables_may_be_padded_otherwise(llama, tmp_path):
    padded = write_llama(tmp_path, vocab_size=320)
    for model, draft in (llama, padded), (padded, llama):
        text, statistics = generate(model, draft=draft)
        assert text == generate(model, draft="none")[0] and statistics.drafted_tokens


def test_auto_does_without_a_head_that_is_damaged_or_has_no_room(
    qwen, tmp_path, monkeypatch, caplog
):
    file = as_gguf(qwen).write(tmp_path / "model.gguf", {}, {"blk.2.attn_k.weight": None})
    for model in qwen, file:
        with vkq.load(model, backend="numpy") as loaded:
            assert loaded._engine.runner.has_drafter == (model == qwen)
    assert "MTP head is left out, as tensor" in caplog.text
    with pytest.raises(ModelError, match="k_proj.weight is missing"):
        vkq.load(file, backend="numpy", draft="mtp")

    def load(backend, graph, *rest, load=NumpyBackend.load):
        if graph.drafter:
            raise DeviceMemoryError("no room")
        return load(backend, graph, *rest)

    monkeypatch.setattr(NumpyBackend, "load", load)
    assert generate(qwen)[1].generated_tokens == 41 and "no room for it" in caplog.text
    with pytest.raises(DeviceMemoryError):
        generate(qwen, draft="mtp")


def test_a_draft_that_cannot_be_had_is_refused(qwen, llama, tmp_path, monkeypatch):
    other = write_llama(tmp_path / "other")
    spec = json.loads((other / "tokenizer.json").read_text())
    spec["model"]["vocab"] = {
        word: token if token < 3 else 302 - token for word, token in spec["model"]["vocab"].items()
    }
    (other / "tokenizer.json").write_text(json.dumps(spec))
    for model, draft, error, message in [
        (llama, "mtp", ModelError, "no MTP head"),
        (convert(qwen).write(tmp_path / "plain.gguf"), "mtp", ModelError, "no MTP head"),
        (llama, other, ModelError, "another vocabulary"),
        (llama, tmp_path / "mpt", ModelError, "draft is not auto, none, lookup, mtp or a model"),
        (llama, None, InputError, "draft must be auto"),
    ]:
        with pytest.raises(error, match=message):
            vkq.load(model, backend="numpy", draft=draft)
    monkeypatch.delattr(NumpyBackend, "takes_drafters")
    assert generate(qwen)[1].generated_tokens == 41
    with pytest.raises(InputError, match="runs no drafter"):
        generate(qwen, draft="mtp")


def test_the_commands_take_it(qwen):
    run = "run --backend numpy -n 30 --seed 1", qwen, "hello", "--draft"
    plain, drafted = result_of(*run, "none"), result_of(*run, "mtp")
    assert plain["text"] == drafted["text"]
    assert drafted["accepted_tokens"] > 10 and plain["drafted_tokens"] == 0
    assert f"Drafts: {drafted['accepted_tokens']} of" in command(*run, "mtp").stderr
    for words in "chat", "serve --port 0":
        done = command(f"{words} --backend numpy --draft", qwen / "missing", qwen)
        assert done.exit_code and "draft is not auto" in done.stderr


def test_a_server_drafts_under_a_seed(qwen):
    loader = Loader(qwen, Options(backend="numpy", parallel=2, draft="mtp"))
    with serving(loader.start(), loader.tokenizer) as served:
        asked = {"model": "any", "prompt": IDS[:20], "max_tokens": 41, "seed": 6, "temperature": 1}
        text = served.client.completions.create(**asked).choices[0].text
        assert served.metrics()["vkq_accepted_tokens_total"] > 15
    loader.close()
    assert text == generate(qwen, draft="none")[0]
