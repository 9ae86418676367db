"""Tiny random models, written and run by transformers: the independent oracle."""

from copy import deepcopy
from pathlib import Path

import numpy as np

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]  # ids 0, 1 and 2
VOCABULARY = 300
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "<|im_start|>{{ message['role'] }}\n{{ message['content'] }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_CORPUS = [
    "the sky is blue because the air scatters short waves of light more than long ones",
    "the user asks the assistant a question, and the assistant answers the user",
    "a system of small weights runs on the device in the time that it takes to read them",
]
_WINDOW = {"sliding_window": 24}
_ALTERNATING = _WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
_GEMMA = {"head_dim": 64, "query_pre_attn_scalar": 64}
_YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 32}
# What makes each architecture differ from Llama within 70 positions.
ARCHITECTURES = {
    "llama": {},
    "mistral": {"sliding_window": 24},
    "qwen2": {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1},
    "qwen3": {"head_dim": 64, "tie_word_embeddings": True},
    "bitnet": {"tie_word_embeddings": True},
    "gpt2": {},
    "qwen3_5_text": {
        "head_dim": 32,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
    },
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_multiple_of": 64},
    "ministral": _ALTERNATING | {"head_dim": 32},
    "ministral3": {
        "head_dim": 32,
        "rope_parameters": _YARN
        | {"rope_theta": 500.0, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3},
    },
    "gemma2": _GEMMA | _WINDOW | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": _GEMMA
    | _ALTERNATING
    | {
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 900.0},
        }
    },
    "gemma4_text": _ALTERNATING
    | {
        "head_dim": 32,
        "global_head_dim": 64,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "hidden_size_per_layer_input": 0,
        "final_logit_softcapping": 3.0,
    },
    "phi3": _WINDOW | {"partial_rotary_factor": 0.75, "pad_token_id": 0},
    "granite": {
        "embedding_multiplier": 6.0,
        "attention_multiplier": 0.1,
        "residual_multiplier": 0.4,
        "logits_scaling": 3.0,
        "tie_word_embeddings": True,
    },
    "smollm3": {"no_rope_layer_interval": 2, "pad_token_id": 0},
    "olmo2": {},
    "olmo3": _ALTERNATING
    | {
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
            "full_attention": _YARN | {"rope_theta": 500.0},
        }
    },
}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_LOCAL_EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 64}
MIXTURES = {
    "gpt_oss": _LOCAL_EXPERTS
    | _WINDOW
    | {"head_dim": 32, "rope_parameters": _YARN | {"rope_theta": 500.0, "truncate": False}},
    "mixtral": _LOCAL_EXPERTS,
    "granitemoe": ARCHITECTURES["granite"] | _LOCAL_EXPERTS,
    "qwen3_moe": _EXPERTS | {"norm_topk_prob": True},
    "qwen3_5_moe_text": ARCHITECTURES["qwen3_5_text"]
    | _EXPERTS
    | {"shared_expert_intermediate_size": 96},
    "lfm2_moe": _EXPERTS | {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
}
GEMMA4_FORMS = {
    "31B": {"global_head_dim": 512},
    "26B": {
        "enable_moe_block": True,
        "num_experts": 6,
        "top_k_experts": 2,
        "moe_intermediate_size": 64,
    },
    "E2B": {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 64,
        "vocab_size_per_layer_input": 300,
        "attention_k_eq_v": False,
    },
}
EVERY_KIND = [*ARCHITECTURES, *MIXTURES, "26B", "E2B"]  # of block: for `write_kind`


def write_kind(folder, kind, **settings) -> Path:
    model_type = "gemma4_text" if kind in GEMMA4_FORMS else kind
    return write_model(
        folder, model_type, tokenizer=False, **GEMMA4_FORMS.get(kind, {}), **settings
    )


def write_llama(folder, **settings) -> Path:
    return write_model(folder, "llama", **settings)


def write_model(
    folder, model_type, *, dtype="float32", shard=False, tokenizer=True, seed=0, **config_overrides
) -> Path:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    settings = {
        "num_hidden_layers": 2,
        "hidden_size": 128,
        "num_attention_heads": 4,
        "vocab_size": VOCABULARY,
        "max_position_embeddings": 256,
        "bos_token_id": 0,
        "eos_token_id": 2,
    }
    if model_type != "gpt2":
        settings |= {"num_key_value_heads": 2, "intermediate_size": 192}
    settings |= deepcopy(
        (ARCHITECTURES | MIXTURES)[model_type] | config_overrides
    )  # they get edited
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings))
    # With the default initialization attention is nearly uniform, and a wrong RoPE goes unseen.
    random = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "norm" in name or (".ln_" in name and name.endswith("weight")):
                weight.uniform_(0.5, 1.5, generator=random)
                adds_one = (
                    model_type.startswith(("gemma2", "gemma3", "qwen3_5"))
                    and "linear_attn" not in name
                )
                weight -= int(adds_one)
                if model_type == "gemma4_text" and "q_norm" in name:  # it scales no scores
                    weight *= 1.5 * len(weight) ** -0.5
            elif name.endswith("A_log"):  # some heads must remember the first tokens
                weight.uniform_(-5, 1, generator=random)
            elif name.endswith(("sinks", "_proj_bias")):  # some must reach gpt-oss's clamps
                weight.normal_(0, 0.3 if "down" in name else 4, generator=random)
            elif name.endswith(("router.scale", "per_expert_scale")):
                weight.uniform_(0.5, 9, generator=random)
            elif weight.ndim == 1:
                weight.normal_(0, 0.3, generator=random)
            else:
                weight.normal_(0, 1.3 * weight.shape[-1] ** -0.5, generator=random)
        for name, buffer in model.named_buffers():
            if name.endswith("expert_bias"):
                buffer.normal_(0, 0.2, generator=random)
            if name.endswith("layer_scalar"):
                buffer.uniform_(0.3, 0.9, generator=random)
    model.to(getattr(torch, dtype)).save_pretrained(
        folder, max_shard_size="200KB" if shard else "1GB"
    )
    if tokenizer:
        write_tokenizer(folder)
    return Path(folder)


def write_multimodal(folder, text_folder, model_type, *, published_names=True) -> Path:
    """The model of `text_folder`, inside a model that also has a vision tower."""
    from safetensors.torch import save_model
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    text = AutoModelForCausalLM.from_pretrained(text_folder)
    vision = {"hidden_size": 16, "intermediate_size": 16, "head_dim": 16, "patch_size": 2}
    vision |= {"num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 32}
    vision |= {"depth": 1, "num_heads": 1, "out_hidden_size": 128}  # Qwen's names
    config = AutoConfig.for_model(
        model_type,
        text_config=text.config.to_dict(),
        vision_config=vision,
        tie_word_embeddings=text.config.tie_word_embeddings,
    )
    model = AutoModelForImageTextToText.from_config(config)
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.lm_head.load_state_dict(text.lm_head.state_dict())
    model.save_pretrained(folder)
    if not published_names:
        save_model(model, Path(folder, "model.safetensors"))
    return Path(folder)


def write_tokenizer(folder, *, add_bos=False, chat_template=CHAT_TEMPLATE):
    """A byte-level BPE tokenizer with `VOCABULARY` tokens."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
    from transformers import PreTrainedTokenizerFast

    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    bpe.train_from_iterator(_CORPUS, trainer)
    bos, _, eos = SPECIAL_TOKENS
    if add_bos:
        bpe.post_processor = processors.TemplateProcessing(f"{bos} $A", special_tokens=[(bos, 0)])
    PreTrainedTokenizerFast(
        tokenizer_object=bpe, bos_token=bos, eos_token=eos, chat_template=chat_template
    ).save_pretrained(folder)


def oracle_logits(folder_or_id, ids) -> np.ndarray:
    """float32 [len(ids), vocabulary]."""
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(
        str(folder_or_id),
        dtype=torch.float32,
        attn_implementation="eager",  # the default leaves out the scores' soft cap
    )
    with torch.no_grad():
        return model(torch.tensor([[int(i) for i in ids]])).logits[0].numpy()
