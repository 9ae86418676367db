"""`vkq.load` and `Model`, on the NumPy backend."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import vkq
from tiny_models import VOCABULARY, oracle_logits, write_llama
from vkq.backends.base import Sampling
from vkq.engine import Engine
from vkq.models import build_graph, open_checkpoint
from vkq.quantize.options import QuantizeOptions

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
HELLO = [{"role": "user", "content": "the sky"}]
IDS = list(range(3, 60))


def relative_l2(got, wanted):
    return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VKQ_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def model(folder):
    with vkq.load(folder, backend="numpy") as loaded:
        yield loaded


def answer(model, prompt=HELLO, **settings):
    return "".join(model.generate(prompt, **{"max_tokens": 20, "seed": 1} | settings))


def script(monkeypatch, tokens):
    """Make the model say these tokens."""
    monkeypatch.setattr(Engine, "stream", lambda *arguments: (token for token in tokens))


def test_importing_is_light_and_functions_are_not_hidden_by_modules():
    code = (
        "import sys, vkq, vkq.cli\n"
        "assert not {'numpy', 'rich', 'tokenizers', 'vulkan'} & set(sys.modules)\n"
        "assert all(callable(getattr(vkq, name)) for name in vkq.__all__ * 2)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_smollm2_matches_transformers_in_prefill_and_decode():
    story = " ".join(f"On day {n} the keeper counted {n * n} gulls." for n in range(20))
    with vkq.load(SMOLLM2, backend="numpy") as model:
        ids = model.encode(story)[:200]
        logits = model.logits(ids)
        assert logits.shape[0] == 200
        assert relative_l2(logits, oracle_logits(SMOLLM2, ids)) < 1e-2
        model._engine.runner.max_rows = 1
        assert relative_l2(model.logits(ids[:70]), logits[:70]) < 2e-3


def test_text_is_the_decoded_tokens(model):
    tokens = list(model._engine.generate(model.encode(HELLO), Sampling(), 20))
    assert answer(model, temperature=0) == model.decode(tokens).rstrip("\ufffd")
    last = model.statistics
    assert (last.generated_tokens, last.finish_reason) == (20, "length")
    assert last.cached_tokens == last.prompt_tokens - 1


def test_a_seed_repeats_an_answer_and_none_does_not(model):
    assert answer(model) == answer(model) != answer(model, seed=2)
    assert answer(model, seed=None) != answer(model, seed=None)


@pytest.mark.parametrize(
    ("stop", "wanted"),
    [
        (None, "é is 漢 blue"),
        ("s 漢", "é i"),
        (["x", "lu"], "é is 漢 b"),
        ("blue!", "é is 漢 blue"),
    ],
)
def test_an_answer_ends_at_a_stop_string_or_the_end_token(model, monkeypatch, stop, wanted):
    script(monkeypatch, model.encode("é is 漢 blue<|im_end|> more"))
    assert answer(model, stop=stop) == wanted
    assert model.statistics.finish_reason == "stop"


def test_statistics_say_why_an_answer_ended(folder):
    with vkq.load(folder, backend="numpy", context=12) as model:
        answer(model, "the sky", max_tokens=None)
        assert model.statistics.finish_reason == "context"
        assert model.statistics.prompt_tokens + model.statistics.generated_tokens == 12
        assert answer(model, "the sky", max_tokens=0) == ""
        next(model.generate("the sky", seed=1))
        assert model.statistics.finish_reason == "cancelled"


def test_other_calls_do_not_disturb_an_answer(model):
    wanted, pieces = answer(model), []
    for piece in model.generate(HELLO, max_tokens=20, seed=1):
        pieces.append(piece)
        model.logits(IDS)
    assert "".join(pieces) == wanted


def test_threads_may_share_a_model(model):
    prompts = ["the sky", "a system", "the user", "light"]
    wanted = [answer(model, prompt) for prompt in prompts]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda prompt: answer(model, prompt), prompts)) == wanted


def test_a_closed_model_says_so(model):
    running, unstarted = model.generate(HELLO, seed=1), model.generate(HELLO)
    next(running)
    model.close()
    for use in (running.__next__, unstarted.__next__, lambda: model.logits(IDS)):
        with pytest.raises(vkq.Error, match="closed"):
            use()
    with pytest.raises(vkq.Error, match="closed"):
        model.generate(HELLO)


def test_no_tokenizer_still_gives_logits(tmp_path):
    with vkq.load(write_llama(tmp_path, tokenizer=False), backend="numpy") as model:
        assert relative_l2(model.logits(np.array(IDS)), oracle_logits(tmp_path, IDS)) < 3e-3
        with pytest.raises(vkq.Error, match="no tokenizer"):
            model.generate("the sky")


def test_overflow_raises_and_is_never_sampled(tmp_path):
    file = write_llama(tmp_path) / "model.safetensors"
    tensors = load_file(file)
    tensors["model.layers.0.self_attn.v_proj.weight"] *= 1e6  # beyond the cache's float16
    save_file(tensors, file)
    with vkq.load(tmp_path, backend="numpy") as model:
        with pytest.raises(vkq.Error, match="NaN"):
            model.logits(IDS)
        with pytest.raises(vkq.Error, match="NaN"):
            answer(model)


@pytest.mark.parametrize("tied", [False, True])
def test_fewer_bits_give_larger_errors(tmp_path, tied):
    folder = write_llama(tmp_path / "llama", tie_word_embeddings=tied, hidden_size=96)
    wanted, errors = oracle_logits(folder, IDS), []
    for act_bits in (16, None, 3):
        with vkq.load(folder, mode="bipolar8", act_bits=act_bits, backend="numpy") as model:
            errors.append(relative_l2(model.logits(IDS), wanted))
    assert errors[0] < errors[1] < 0.1 < errors[2]


def test_a_budget_is_kept_and_progress_reported(folder):
    reports = []
    with vkq.load(
        folder, bits=4.5, backend="numpy", progress=lambda *r: reports.append(r)
    ) as model:
        assert 4 < model.bits_per_weight <= 4.5
    assert reports[-1][0] == reports[-1][1] > 0


def test_act_bits_spare_the_head_and_float_layers(folder):
    stored = build_graph(open_checkpoint(folder))
    for mode, act_bits, wanted in [("ternary", 4, (4, 8)), ("ternary", 16, (16, 16))]:
        graph = QuantizeOptions(mode=mode, act_bits=act_bits).quantize(stored, "test")
        (blocks,) = {p.transform.act_bits for p, _ in graph.block_projections()}
        assert (blocks, graph.vocabulary_projections()[-1].transform.act_bits) == wanted
    graph = QuantizeOptions(act_bits=4).quantize(stored, "test")
    assert {p.transform.act_bits for p, _ in graph.block_projections()} == {16}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"bits": 4, "mode": "ternary"}, "not both"),
        ({"bits": float("nan")}, "nan"),
        ({"bits": "4"}, "bits"),
        ({"mode": "octal"}, "octal"),
        ({"head_bits": 9}, "head_bits"),
        ({"act_bits": 0}, "activation bits"),
        ({"context": 0}, "context"),
        ({"parallel": 0}, "parallel"),
        ({"parallel": 65}, "64 or less"),
        ({"dispatch": "eager"}, "eager"),
        ({"backend": "metal"}, "metal"),
        ({"progress": True}, "progress"),
    ],
)
def test_load_checks_its_arguments_before_it_looks_for_the_model(tmp_path, settings, message):
    with pytest.raises(vkq.Error, match=message) as caught:
        vkq.load(tmp_path / "absent", **{"backend": "numpy"} | settings)
    assert "absent" not in str(caught.value)


def test_the_context_is_at_most_the_models(model, folder):
    assert model.context == 256
    with pytest.raises(vkq.Error, match="257.*256") as refusal:
        vkq.load(folder, backend="numpy", context=257)
    assert refusal.value.most == 256


@pytest.mark.parametrize(
    ("prompt", "settings", "message"),
    [
        ("", {}, "empty"),
        ([], {}, "empty"),
        (None, {}, "messages"),
        ([{"role": "user"}], {}, "content"),
        ("#" * 300, {}, "300.*256"),
        ("a", {"temperature": -1}, "temperature"),
        ("a", {"temperature": float("inf")}, "temperature"),
        ("a", {"top_k": 1.5}, "top_k"),
        ("a", {"top_p": float("nan")}, "top_p"),
        ("a", {"min_p": 2}, "min_p"),
        ("a", {"repeat_penalty": 0}, "repeat_penalty"),
        ("a", {"seed": "x"}, "seed"),
        ("a", {"max_tokens": -1}, "max_tokens"),
        ("a", {"stop": [""]}, "stop"),
        ("a", {"stop": 3}, "stop"),
    ],
)
def test_generate_checks_its_arguments_at_the_call(model, prompt, settings, message):
    with pytest.raises(vkq.Error, match=message):
        model.generate(prompt, **settings)


@pytest.mark.parametrize("ids", [[], [-1], [VOCABULARY], [1.0], [[1]], "text", 7, [1] * 257])
def test_bad_token_ids_are_refused(model, ids):
    with pytest.raises(vkq.Error):
        model.logits(ids)
