import json

import numpy as np
import pytest
import safetensors.numpy

import vkq
from tiny_models import ARCHITECTURES, VOCABULARY, oracle_logits, write_llama, write_model
from vkq.errors import ModelError
from vkq.models import build_graph, open_checkpoint

IDS = np.random.default_rng(0).integers(0, VOCABULARY, 70).tolist()
LINEAR = {"rope_type": "linear", "factor": 4.0}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
TUNED_YARN = YARN | {"beta_fast": 4, "beta_slow": 0.5, "truncate": False, "attention_factor": 0.9}
RATIO_YARN = YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}


def edit_config(folder, **changes):
    """None removes a key."""
    config = json.loads((folder / "config.json").read_text()) | changes
    kept = {key: value for key, value in config.items() if value is not None}
    (folder / "config.json").write_text(json.dumps(kept))


def assert_logits(folder, expected):
    with vkq.load(folder, backend="numpy") as model:
        errors = np.linalg.norm(model.logits(IDS) - expected, axis=1)
    assert (errors / np.linalg.norm(expected, axis=1)).max() < 5e-3  # the KV cache is f16


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"tie_word_embeddings": True, "dtype": "bfloat16"},
        {"head_dim": 24, "num_key_value_heads": 1},
        {"attention_bias": True, "mlp_bias": True},
        {"hidden_act": "relu2", "rms_norm_eps": 0.01},
        {"hidden_act": "gelu_pytorch_tanh"},
    ],
    ids=str,
)
def test_logits_equal_those_of_transformers(tmp_path, settings):
    write_llama(tmp_path, tokenizer=False, **settings)
    assert_logits(tmp_path, oracle_logits(tmp_path, IDS))


@pytest.mark.parametrize(
    ("scaling", "older"),
    [
        ({"rope_type": "default"}, None),
        (LINEAR, {"type": "linear", "factor": 4}),
        *[(scaling, scaling) for scaling in (LLAMA3, YARN, TUNED_YARN, RATIO_YARN)],
        (YARN | {"original_max_position_embeddings": 256}, {"type": "yarn", "factor": 4}),
        (YARN, YARN | {"original_max_position_embeddings": 64.0}),
    ],
    ids=str,
)
def test_rope_as_transformers_5_and_4_write_it(tmp_path, scaling, older):
    write_llama(tmp_path, tokenizer=False, rope_parameters=scaling | {"rope_theta": 500.0})
    expected = oracle_logits(tmp_path, IDS)
    assert_logits(tmp_path, expected)
    edit_config(tmp_path, rope_parameters=None, rope_theta=500, rope_scaling=older, head_dim=None)
    assert_logits(tmp_path, expected)


def test_rope_with_a_divisor_for_each_frequency(tmp_path):
    from transformers import AutoModel

    write_llama(tmp_path, tokenizer=False, rope_parameters=LLAMA3 | {"rope_theta": 500.0})
    expected = oracle_logits(tmp_path, IDS)
    scaled = AutoModel.from_pretrained(tmp_path).rotary_emb.inv_freq.numpy()
    factors = (500 ** (-np.arange(16) / 16) / scaled).tolist()
    rope = {"rope_type": "factors", "rope_theta": 500, "factors": factors}
    edit_config(tmp_path, rope_parameters=rope)
    assert_logits(tmp_path, expected)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        *[(model_type, {}) for model_type in ARCHITECTURES if model_type != "llama"],
        ("mistral", {"sliding_window": None}),
        ("qwen2", {"use_sliding_window": False}),
        ("qwen2", {"layer_types": ["sliding_attention", "full_attention"]}),
        ("qwen3", {"attention_bias": True}),
        ("gemma2", {"query_pre_attn_scalar": 20, "attn_logit_softcapping": None}),
        ("gemma3_text", {"query_pre_attn_scalar": 100, "final_logit_softcapping": 3.0}),
        ("smollm3", {"use_sliding_window": True, "sliding_window": 24}),
        ("gpt2", {"n_inner": 72, "tie_word_embeddings": False, "dtype": "float16"}),
    ],
    ids=str,
)
def test_each_architecture_equals_transformers(tmp_path, model_type, settings):
    write_model(tmp_path, model_type, tokenizer=False, **settings)
    assert_logits(tmp_path, oracle_logits(tmp_path, IDS))


@pytest.mark.parametrize(
    ("model_type", "absent"),
    [
        ("qwen2", ["layer_types"]),
        ("bitnet", ["hidden_act", "rms_norm_eps", "rope_parameters"]),
        ("gemma2", ["layer_types", "hidden_activation", "tie_word_embeddings", "rope_parameters"]),
        ("phi3", ["rms_norm_eps", "original_max_position_embeddings"]),
        ("smollm3", ["no_rope_layers", "layer_types", "rope_parameters", "tie_word_embeddings"]),
        ("gpt2", ["tie_word_embeddings", "activation_function"]),
    ],
)
def test_absent_keys_take_the_architectures_own_defaults(tmp_path, model_type, absent):
    expected = oracle_logits(write_model(tmp_path, model_type, tokenizer=False), IDS)
    edit_config(tmp_path, **dict.fromkeys(absent))
    assert_logits(tmp_path, expected)


def test_real_gpt2_generates_the_oracles_greedy_text():
    """Its file also has bare tensor names and stored masks."""
    from transformers import AutoTokenizer

    name, prompt = "openai-community/gpt2", "Alan Turing theorized that computers would one day"
    tokenizer = AutoTokenizer.from_pretrained(name)
    with vkq.load(name, backend="numpy", context=64) as model:
        text = "".join(model.generate(prompt, temperature=0, max_tokens=40))
    start, ids = len(tokenizer.encode(prompt)), tokenizer.encode(prompt + text)
    assert len(ids) == start + 40
    # Each token is the oracle's choice after those before it, so the texts are equal.
    assert oracle_logits(name, ids).argmax(1)[start - 1 : -1].tolist() == ids[start:]


@pytest.mark.parametrize(
    ("model_type", "changes", "message"),
    [
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gpt2", {"n_embd": None}, "n_embd is missing"),
        ("gpt2", {"n_positions": 512}, r"wpe.weight has shape \[256, 128\]"),
        ("qwen2", {"layer_types": ["linear_attention"] * 2}, "layer_types"),
        ("mistral", {"sliding_window": 0}, "sliding_window"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"model_type": "gemma2"}, "k_norm.* is unused"),
        ("phi3", {"rope_parameters": {"partial_rotary_factor": 0.1}}, "an even number"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers .* a list of 2 flags"),
        ("ministral3", {"max_position_embeddings": 1 << 40}, "max_position_embeddings"),
        ("bitnet", {"model_type": "llama"}, "sub_norm.* is unused"),
        ("qwen3", {"model_type": "qwen2"}, "q_proj.bias is missing"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(tmp_path, model_type, changes, message):
    edit_config(write_model(tmp_path, model_type, tokenizer=False), **changes)
    with pytest.raises(ModelError, match=message):
        build_graph(open_checkpoint(tmp_path))


def test_a_tied_head_is_the_table_however_it_is_stored(tmp_path):
    path = write_llama(tmp_path, tokenizer=False, tie_word_embeddings=True) / "model.safetensors"
    tensors = safetensors.numpy.load(path.read_bytes())
    table = tensors.pop("model.embed_tokens.weight")
    for stored, matrices in [
        ({"model.embed_tokens.weight": table}, 1),
        ({"lm_head.weight": table}, 1),
        ({"model.embed_tokens.weight": table, "lm_head.weight": table}, 1),
        ({"model.embed_tokens.weight": table, "lm_head.weight": -table}, 2),
    ]:
        path.unlink()
        path.write_bytes(safetensors.numpy.save(tensors | stored))
        assert len(build_graph(open_checkpoint(tmp_path)).vocabulary_projections()) == matrices


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "architecture 'mamba'"),
        ({"hidden_act": "mish"}, "activation 'mish'"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "short_factor is missing"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "RoPE type 'dynamic'"),
        ({"rope_scaling": {"type": "linear"}}, "factor is missing from rope_scaling"),
        ({"rope_scaling": {"type": "factors", "factors": [1.0]}}, "must be 16 positive numbers"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"head_dim": 12}, "head size 12.*multiple of 8"),
        ({"head_dim": 1 << 40}, "head size"),
        ({"num_key_value_heads": 3}, r"\(4\) must be a multiple of num_key_value_heads \(3\)"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"vocab_size": "300"}, "vocab_size .* positive integer"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps .* positive number"),
        ({"num_hidden_layers": 1}, r"layers.1.* \(and 8 more\) is unused"),
        ({"num_hidden_layers": 10**9}, "layers.2.* is missing"),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(tmp_path, changes, message):
    edit_config(write_llama(tmp_path, tokenizer=False), **changes)
    with pytest.raises(ModelError, match=message):
        build_graph(open_checkpoint(tmp_path))


def with_keys(folder, **keys):
    """Unlike `edit_config`, this writes nulls."""
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | keys))
    return folder


ADDED_YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}


@pytest.mark.parametrize(
    ("model_type", "keys", "context"),
    [
        ("qwen3", {"rope_scaling": ADDED_YARN}, 128),
        ("olmo2", {"rope_scaling": ADDED_YARN, "original_max_position_embeddings": 24}, 96),
        ("llama", {"rope_scaling": {"type": "yarn", "factor": 3.0, "truncate": None}}, 96),
        ("mistral", {"rope_scaling": {"type": "linear", "factor": 2.5}}, 80),
    ],
)
def test_scaling_that_a_user_adds_lengthens_the_context(tmp_path, model_type, keys, context):
    write_model(tmp_path, model_type, tokenizer=False, max_position_embeddings=32)
    assert_logits(with_keys(tmp_path, **keys), oracle_logits(tmp_path, IDS))
    with pytest.raises(vkq.Error, match=str(context)):
        vkq.load(tmp_path, backend="numpy", context=context + 1)


@pytest.mark.parametrize("model_type", ["mistral", "smollm3"])
def test_only_the_layers_that_a_config_lists_slide(tmp_path, model_type):
    write_model(tmp_path, model_type, tokenizer=False)
    kinds = ["full_attention", "sliding_attention"]
    with_keys(tmp_path, layer_types=kinds, sliding_window=9, head_dim=32)
    assert_logits(tmp_path, oracle_logits(tmp_path, IDS))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"rope_parameters": None, "rope_theta": None}, "rope_theta in .* is null"),
        ({"rope_parameters": {"rope_theta": None}}, "rope_theta in rope_parameters .* is null"),
        ({"is_causal": False}, "is_causal"),
    ],
)
def test_a_key_that_changes_the_answer_is_not_passed_over(tmp_path, keys, message):
    with pytest.raises(ModelError, match=message):
        vkq.load(with_keys(write_llama(tmp_path, tokenizer=False), **keys), backend="numpy")
