import shutil
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

import vkq
from gguf_blocks import EXACT, FLOATS, Stored, encode, lay_out
from gguf_files import bpe_metadata, convert, llama3_pattern, split_by, train_bpe
from running import graph_of
from tiny_models import VOCABULARY, write_llama, write_model
from vkq.backends.base import Sampling
from vkq.errors import ModelError
from vkq.models import open_checkpoint
from vkq.quantize.options import QuantizeOptions
from vkq.tools.inspection import inspect_model
from vkq.tools.plots.mode_map import plot_modes
from vkq.tools.tune.model import tune_model

IDS = np.random.default_rng(0).integers(0, VOCABULARY, 70).tolist()
WIDE = {"hidden_size": 256, "intermediate_size": 256}  # K types have blocks of 256
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
YARN_KEYS = {"scaling.type": "yarn", "scaling.factor": 4.0, "scaling.original_context_length": 64}


def logits_of(path, ids=IDS, act_bits=16):
    with vkq.load(path, backend="numpy", act_bits=act_bits) as model:
        return model.logits(ids)


def errors(logits, expected):
    return np.linalg.norm(logits - expected, axis=1) / np.linalg.norm(expected, axis=1)


def assert_logits(path, converted):
    assert errors(logits_of(path), converted.logits(IDS)).max() < 5e-3  # the KV cache is f16


@pytest.fixture(autouse=True, scope="module")
def _one_thread():
    """Torch's threads spin for each other, which is ten times slower when a core is busy."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "modèle à moi.gguf"


@pytest.fixture(scope="module")
def wide_llama(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("wide"), tokenizer=False, **WIDE)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    source = write_llama(tmp_path_factory.mktemp("llama"))
    converted = convert(source, "Q4_0")
    converted.metadata |= bpe_metadata(AutoTokenizer.from_pretrained(source), "gpt-2")
    return converted


@pytest.mark.parametrize("kind", [*EXACT, *FLOATS])
def test_logits_in_each_type(wide_llama, path, kind, caplog):
    converted = convert(wide_llama, kind)
    assert_logits(converted.write(path), converted)
    assert not caplog.records


@pytest.mark.parametrize("kind", ["F32", "Q8_0"])
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 24}),
        ("mistral", {}),
        ("qwen2", {"use_sliding_window": False}),
        ("qwen3", {}),
        ("bitnet", {}),
        ("gpt2", {}),
        ("ministral", {"layer_types": ["full_attention"] * 2}),  # its files state no window
        *[(name, {}) for name in ("ministral3", "gemma2", "gemma3_text", "phi3", "granite")],
        *[(name, {}) for name in ("smollm3", "olmo2", "olmo3")],
    ],
    ids=str,
)
def test_logits_of_each_architecture(tmp_path, path, model_type, settings, kind):
    converted = convert(write_model(tmp_path, model_type, tokenizer=False, **settings), kind)
    assert_logits(converted.write(path), converted)


def test_a_code_table_counts_as_wide_as_it_is_stored(wide_llama, path):
    file = convert(wide_llama, "IQ2_XXS").write(path)
    stored, four, one = (graph_of(file, head_bits=bits) for bits in (16, 4, 1))
    sizes = [graph.vocabulary_projections()[-1].matrix.nbytes for graph in (stored, four, one)]
    assert sizes[0] == sizes[1] > sizes[2]
    plot_modes(path.with_suffix(".svg"), stored, "title")
    assert "code table" in path.with_suffix(".svg").read_text()


def test_tuning_names_each_matrix_by_its_own_type(wide_llama, path):
    kinds = defaultdict(lambda: "Q4_K", attn_v="Q6_K", ffn_gate="IQ2_XXS", ffn_up="IQ2_XXS")
    graph = graph_of(convert(wide_llama, kinds, vocabulary_kind="Q6_K").write(path))
    found = SimpleNamespace(tokens=1), SimpleNamespace(best=None)
    tuner = SimpleNamespace(search=lambda *_: found, cache=SimpleNamespace(remember=lambda *_: 0))
    assert [tuned.name for tuned in tune_model(tuner, graph, [1])] == [
        "bipolar4 384x256",
        "bipolar6 128x256",
        "bipolar4 256x256",
        "IQ2_XXS 512x256",
        "head 300x256",
    ]


def test_rope_pairs_the_same_rows_as_in_safetensors(wide_llama, path):
    converted = convert(wide_llama)
    np.testing.assert_allclose(logits_of(converted.write(path)), logits_of(wide_llama), atol=1e-4)
    # The same rows under an architecture that does not pair them go wrong after position 0.
    unpaired = convert(wide_llama, architecture="qwen2")
    for layer in range(2):
        for part, rows in ("q", 256), ("k", 128), ("v", 128):
            unpaired.tensors[f"blk.{layer}.attn_{part}.bias"] = encode(np.zeros(rows), "F32")
    wrong = errors(logits_of(unpaired.write(path.with_stem("b"))), converted.logits(IDS))
    assert wrong[0] < 5e-3 < wrong[[1, 40]].min()


@pytest.mark.parametrize(
    ("scaling", "keys"),
    [
        ({"rope_type": "default"}, {"scaling.type": "none", "scaling.factor": 4.0}),
        ({"rope_type": "linear", "factor": 4.0}, {"scaling.type": "linear", "scaling.factor": 4.0}),
        ({"rope_type": "linear", "factor": 4.0}, {"scale_linear": 4.0}),
        (YARN, YARN_KEYS),
        (
            YARN | {"beta_fast": 4, "beta_slow": 0.25, "attention_factor": 0.9},
            YARN_KEYS
            | {
                "scaling.yarn_beta_fast": 4.0,
                "scaling.yarn_beta_slow": 0.25,
                "scaling.yarn_attn_factor": 0.9,
            },
        ),
    ],
    ids=["none", "linear", "old linear", "yarn", "tuned yarn"],
)
def test_rope_scaling(tmp_path, path, scaling, keys):
    rope = scaling | {"rope_theta": 500.0}
    converted = convert(write_llama(tmp_path, tokenizer=False, rope_parameters=rope))
    keys = {f"llama.rope.{key}": value for key, value in keys.items()}
    assert_logits(converted.write(path, keys), converted)


def test_llama_3_stores_its_scaling_as_a_tensor(tmp_path, path):
    rope = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    converted = convert(write_llama(tmp_path, rope_parameters=rope | {"rope_theta": 500.0}))
    divisors = 500.0 ** -(np.arange(16) / 16) / converted.oracle.model.rotary_emb.inv_freq.numpy()
    tensors = {"rope_freqs.weight": encode(divisors, "F32")}
    assert_logits(converted.write(path, tensors=tensors), converted)


def test_both_layouts_of_q2_0_give_equal_logits(wide_llama, path):
    converted = convert(wide_llama, "Q2_0/128")
    halved = {}
    for name, stored in converted.tensors.items():
        if stored.type_id == 42:
            scales = np.abs(stored.weights).reshape(-1, 128).max(1).repeat(2)
            halved[name] = lay_out(np.sign(stored.weights), scales, "Q2_0")
    other = converted.write(path.with_stem("g64"), tensors=halved)
    np.testing.assert_array_equal(logits_of(converted.write(path)), logits_of(other))


def test_low_bit_layers_take_8_bit_activations_unrotated(llama, path):
    transform = open_checkpoint(llama.write(path)).projection("lm_head", VOCABULARY, 128).transform
    assert (transform.act_bits, transform.rotate, transform.token_scale) == (8, False, False)
    assert 5e-3 < errors(logits_of(path, act_bits=None), llama.logits(IDS)).mean() < 0.05


@pytest.fixture
def bitnet(tmp_path):
    """With the faults of the official file, and its tokenizer as it should be."""
    special = "<|begin_of_text|>", "<|end_of_text|>", "<|eot_id|>"
    tokenizer = train_bpe(split_by(llama3_pattern()), special=special, ignore_merges=True)
    write_model(tmp_path, "bitnet", tokenizer=False, vocab_size=len(tokenizer), **WIDE)
    converted = convert(tmp_path, "I2_S", vocabulary_kind="F16")
    converted.metadata |= bpe_metadata(tokenizer, None)
    converted.metadata["tokenizer.chat_template"] = "Human: {{ messages }}\n\nBITNETAssistant: "
    return converted, tokenizer


def test_the_official_bitnet_files_faults_are_repaired_aloud(bitnet, path, caplog):
    converted, tokenizer = bitnet
    assert_logits(converted.write(path), converted)
    repairs = "ReLU²", "llama-bpe", "chat template", "<|eot_id|>"
    assert all(repair in line for repair, line in zip(repairs, caplog.messages, strict=True))
    with vkq.load(path, backend="numpy") as model:
        assert model.encode("1234567 it's") == [0, *tokenizer.encode("1234567 it's")]
        chat = model.encode([{"role": "user", "content": "the sky "}])
        assert chat == [0, *tokenizer.encode("User: the sky<|eot_id|>Assistant: ")]


def test_bitnet_stops_at_the_end_of_a_turn(bitnet, path):
    converted, tokenizer = bitnet
    likeliest = converted.logits([0, *tokenizer.encode("1234567 it's")])[-1].argmax()
    head = converted.tensors["token_embd.weight"].weights.copy()
    head[tokenizer.convert_tokens_to_ids("<|eot_id|>")] = 3 * head[likeliest]
    converted.write(path, tensors={"output.weight": encode(head, "F16")})
    with vkq.load(path, backend="numpy") as model:
        assert list(model.generate("1234567 it's", temperature=0, max_tokens=9)) == []
        assert model.statistics.finish_reason == "stop"


def test_i2_s_rounds_activations_by_token_even_in_a_llama(wide_llama, path):
    checkpoint = open_checkpoint(convert(wide_llama, "I2_S").write(path))
    assert checkpoint.projection("model.layers.0.mlp.up_proj", 256, 256).transform.token_scale
    assert not checkpoint.projection("lm_head", VOCABULARY, 256).transform.token_scale


def test_i2_s_prefill_and_decode_agree(bitnet, path):
    converted, _ = bitnet
    with vkq.load(converted.write(path), backend="numpy", act_bits=16) as model:
        prompt = model.encode("the sky")
        decoded = list(model._engine.generate(prompt, Sampling(temperature=0), 33))
        at_once = model.logits([*prompt, *decoded])[len(prompt) - 1 : -1]
    assert len(set(decoded)) > 5
    assert at_once.argmax(1).tolist() == decoded


@pytest.mark.parametrize(
    ("architecture", "activation", "vocabulary"),
    [
        ("bitnet-25", "relu2", "none"),
        ("bitnet", "relu2", "gpt2"),
        ("bitnet", "silu", "llama"),
        ("bitnet-b1.58", "silu", "llama"),
    ],
)
def test_the_other_names_of_bitnet(llama, tmp_path, path, architecture, activation, vocabulary):
    write_model(tmp_path, "bitnet", tokenizer=False, hidden_act=activation, **WIDE)
    converted = convert(tmp_path, "TQ2_0", vocabulary_kind="Q6_K", architecture=architecture)
    tokenizer = {key: value for key, value in llama.metadata.items() if "tokenizer" in key}
    converted.write(path, tokenizer | {"tokenizer.ggml.model": vocabulary})
    assert_logits(path, converted)
    up = open_checkpoint(path).projection("model.layers.0.mlp.up_proj", 256, 256)
    assert up.transform.token_scale


def test_bitnets_lookup_types_are_refused(bitnet, path):
    tl2 = Stored(39, np.zeros(64, np.uint8), np.zeros((256, 256)))
    with pytest.raises(ModelError, match="ffn_up.*TL2.*I2_S"):
        logits_of(bitnet[0].write(path, tensors={"blk.0.ffn_up.weight": tl2}))


def test_smollm2_in_q4_0_generates_the_oracles_text(path):
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    converted, tokenizer = convert(model, "Q4_0"), AutoTokenizer.from_pretrained(model)
    converted.write(path, bpe_metadata(tokenizer, "smollm"))
    messages = [{"role": "user", "content": "Why is the sky blue?"}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    result = converted.oracle.generate(
        torch.tensor([prompt]),
        max_new_tokens=24,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    best = torch.cat(result.logits).topk(2).values
    clear = int((best[:, 0] - best[:, 1] > 0.02).cumprod(0).sum())  # up to the first near-tie
    assert clear >= 12
    with vkq.load(path, backend="numpy", act_bits=16) as loaded:
        text = "".join(loaded.generate(messages, temperature=0, max_tokens=clear))
    assert text == tokenizer.decode(result.sequences[0, len(prompt) :][:clear], True)


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"general.architecture": "mamba2"}, "architecture 'mamba2' is not supported"),
        ({"general.type": "adapter"}, "of type 'adapter'"),
        ({"prism.hadamard.version": 1}, "block_size is missing from the prism.hadamard"),
        ({"llama.rope.scaling.type": "longrope"}, "'longrope' .* not supported"),
        ({"llama.rope.dimension_count": 16}, "rope.dimension_count = 16"),
        ({"llama.logit_scale": 8.0}, "llama.logit_scale .* not supported"),
        ({"llama.expert_shared_count": 8}, "llama.expert_shared_count .* not supported"),
        ({"llama.attention.causal": False}, "attention.causal .* not supported"),
        ({"llama.block_count": None}, "llama.block_count is missing"),
        ({"llama.block_count": 2**30}, "layers.2.* is missing"),
        ({"llama.attention.head_count": [4, 4]}, "head_count .* a positive integer"),
        ({"llama.feed_forward_length": 64}, r"gate_proj.weight has shape \[192, 128\]"),
    ],
    ids=str,
)
def test_metadata_is_applied_or_refused(llama, path, metadata, message):
    with pytest.raises(ModelError, match=message):
        logits_of(llama.write(path, metadata))


def test_keys_that_are_switched_off_do_no_harm(llama, path):
    off = {"expert_count": 0, "attention.causal": True, "attention.sliding_window": 0}
    assert_logits(llama.write(path, {f"llama.{key}": value for key, value in off.items()}), llama)


@pytest.mark.parametrize(
    ("name", "weights", "message"),
    [
        ("blk.0.ffn_other.weight", np.ones((2, 128)), "ffn_other.weight is unused"),
        ("blk.0.attn_sub_norm.weight", np.ones(128), "attn_sub_norm.weight is unused"),
        ("model.norm.weight", np.ones(128), "under two names"),
        ("blk.1.ffn_down.weight", None, "layers.1.mlp.down_proj.weight is missing"),
        ("token_embd.weight", None, "embed_tokens.weight is missing"),
        ("blk.0.attn_q.weight", np.ones((100, 128)), r"attn_q.weight has shape \[100, 128\]"),
        ("blk.0.attn_v.weight", np.ones((2, 32, 128)), "not a matrix"),
        ("output_norm.weight", np.ones((1, 128)), "not a vector"),
        ("output_norm.weight", np.full(128, np.nan), "norm.weight holds NaN"),
        ("blk.0.attn_k.weight", np.full((64, 128), np.inf), "k_proj.weight holds NaN"),
        ("rope_freqs.weight", np.zeros(16), "rope_freqs.weight must hold 16 positive"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_tensor_is_named(llama, path, name, weights, message):
    with pytest.raises(ModelError, match=message):
        logits_of(
            llama.write(path, tensors={name: None if weights is None else encode(weights, "F32")})
        )


@pytest.mark.parametrize("name", ["blk.1.ffn_up.weight", "token_embd.weight"])
def test_inspect_finds_a_scale_that_is_no_number(llama, path, name):
    stored = encode(llama.tensors[name].weights, "Q4_0")
    stored.data[-18:-16] = 0xFF
    with pytest.raises(ModelError, match=f"{name} holds NaN"):
        inspect_model(llama.write(path, tensors={name: stored}), QuantizeOptions())


def test_a_file_is_known_by_its_content_and_fingerprinted_by_it(llama, path, tmp_path):
    blob = shutil.copy(llama.write(path), tmp_path / "sha256-0123")
    assert_logits(blob, llama)
    before = open_checkpoint(path).fingerprint
    assert open_checkpoint(path).fingerprint == before
    llama.write(path, tensors={"output_norm.weight": encode(np.ones(128), "F32")})
    assert open_checkpoint(path).fingerprint != before


@pytest.mark.parametrize("bare_first", [False, True])
def test_a_split_model_opens_from_any_part(llama, path, bare_first):
    llama.write(path, split_max_tensors=8, small_first_shard=bare_first)
    parts = sorted(path.parent.glob("*.gguf"))
    assert len(parts) == 3 + bare_first
    for part in parts[0], parts[-1]:
        assert_logits(part, llama)


def test_what_is_wrong_with_a_split_model_is_named(llama, path):
    llama.write(path, split_max_tensors=8)
    first, second, third = sorted(path.parent.glob("*.gguf"))
    with pytest.raises(ModelError, match="one of 3 parts"):
        open_checkpoint(shutil.copy(first, path))
    second.unlink()
    with pytest.raises(ModelError, match="00002-of-00003.gguf is missing"):
        open_checkpoint(first)
    shutil.copy(third, second)
    with pytest.raises(ModelError, match="is not part 2 of 3"):
        open_checkpoint(first)


def test_the_hub_gives_the_named_files_parts_and_only_once(hub, llama, tmp_path):
    hub.folder = tmp_path / "repository"
    (hub.folder / "Q4_0").mkdir(parents=True)
    llama.write(hub.folder / "other.gguf")
    name = f"owner/model:Q4_0/{llama.write(hub.folder / 'Q4_0/m.gguf', split_max_tensors=8).name}"
    assert "is not cached" in hub.open(name, HF_HUB_OFFLINE="1")
    assert hub.open(name) == "300 True"
    assert not [path for path in hub.requests if "other" in path]
    hub.requests.clear()
    assert hub.open(name) == "300 True"
    assert hub.requests == []
    assert "has no typo.gguf" in hub.open("owner/model:typo.gguf")
    assert "has 2 GGUF models" in hub.open("owner/model")
