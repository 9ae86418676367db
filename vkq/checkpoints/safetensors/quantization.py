"""A folder's quantization settings: in config.json, or in the file that a quantizing tool wrote."""

from pathlib import Path

from vkq.checkpoints.config import Config
from vkq.checkpoints.reading import read_config
from vkq.errors import ModelError

# AutoGPTQ and GPTQModel write the first, and AutoAWQ the second.
TOOL_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
_OLDER_KEYS = {"w_bit": "bits", "q_group_size": "group_size"}
# Each of these makes a layer more than the product of its input and its stored weights.
_REFUSED = "rotation", "rotation_config", "activation", "adapter", "dynamic", "is_marlin_format"
# GPTQModel reads its own file first, so the two must not describe different layouts.
_LAYOUT = "bits", "group_size", "checkpoint_format"


def read_quantization(folder: Path, config: Config) -> Config:
    """The settings, which are empty for a float model."""
    settings = config.section("quantization_config")
    _require_plain_layers(settings)
    for name, method in TOOL_FILES.items():
        if own := _read_tool_file(folder / name):
            _require_plain_layers(own)
            _require_same_layout(settings, own)
            values = {"quant_method": method} | own.values | settings.values
            return Config(values, settings.source if settings.values else own.source)
    return settings


def weight_names(settings: Config) -> list[str]:
    """The names other than "model" that tools give these weights, without .safetensors."""
    if settings.values.get("quant_method") != "gptq":
        return []
    bits, group = settings.count("bits"), settings.integer("group_size", 128)
    given = settings.text("model_file_base_name", "")
    return [*filter(None, [given]), f"gptq_model-{bits}bit-{group}g"]


def _read_tool_file(path: Path) -> Config | None:
    values = read_config(path, optional=True).values
    values = {_OLDER_KEYS.get(key, key): value for key, value in values.items()}
    return Config(values, str(path)) if "bits" in values else None  # others use these names too


def _require_plain_layers(settings: Config) -> None:
    for key in _REFUSED:
        if settings.values.get(key):
            raise ModelError(
                f"{key} in {settings.source} is not supported: "
                "use a checkpoint that was quantized without it"
            )


def _require_same_layout(settings: Config, own: Config) -> None:
    for key in _LAYOUT:
        ours, theirs = settings.values.get(key), own.values.get(key)
        if None not in (ours, theirs) and ours != theirs:
            raise ModelError(
                f"{key} is {ours!r} in {settings.source}, but {theirs!r} in {own.source}: "
                "correct the one that is wrong"
            )
