"""The `prism.hadamard` keys of Bonsai 2, whose matrices multiply a rotated input."""

from itertools import accumulate
from typing import Any

from vkq.checkpoints.config import Config
from vkq.checkpoints.gguf.architectures import Architecture
from vkq.checkpoints.gguf.keys import Keys
from vkq.errors import ModelError

_PREFIX = "prism.hadamard."
_KNOWN = {
    *("version", "tied_output", "block_size", "transform", "axis", "gdn_v_grouped"),
    *("sign_mode", "sign_widths", "sign_values", "weight_names", "inverse_weight_names"),
}
_EMBEDDING = "token_embd.weight"


def read_rotation(keys: Keys, architecture: Architecture) -> dict[str, Any]:
    """The config's `hadamard` section, which models/rotation.py reads; or nothing."""
    found = {
        k.removeprefix(_PREFIX): v for k, v in keys.metadata.values.items() if k.startswith(_PREFIX)
    }
    if not found:
        return {}
    own = Config(found, f"the {_PREFIX}* keys of {keys.metadata.source}")
    if unknown := sorted(found.keys() - _KNOWN):
        raise ModelError(f"{unknown[0]} in {own.source} is not supported: use a model without it")
    own.choice("transform", ("normalized-sylvester-walsh-hadamard",))
    own.choice("axis", ("input-last-dimension",))
    names, inverses = own.texts("weight_names", []), own.texts("inverse_weight_names", [])
    tied = own.flag("tied_output", False)
    if own.count("version") != 1 + tied or inverses not in ([], [_EMBEDDING]):
        raise ModelError(
            f"{own.source} are not supported: use a model of version 1, or of version 2 with "
            f"tied_output, whose only inverse is of {_EMBEDDING}"
        )
    if tied != (bool(inverses) and "output.weight" not in keys.tensors):
        raise ModelError(
            f"tied_output in {own.source} does not fit the tensors: get an undamaged checkpoint"
        )
    if missing := [name for name in names if name not in keys.tensors]:
        raise ModelError(
            f"{own.source} list {missing[0]}, which is missing: get an undamaged checkpoint"
        )
    rotated = [name for name in names + inverses * tied if name not in keys.tensors_read]
    section = {
        "block_size": own.count("block_size"),
        "signs": _signs(own)
        if own.choice("sign_mode", ("identity", "explicit")) == "explicit"
        else None,
        "matrices": list(map(architecture.rename, rotated)),
        "embedding": bool(inverses),
        "grouped_value_heads": own.flag("gdn_v_grouped", False),
    }
    return {"hadamard": section}


def _signs(own: Config) -> dict[str, str]:
    """For each width of input, a string of + and -."""
    widths, values = own.values.get("sign_widths"), own.values.get("sign_values")
    if not (
        isinstance(widths, list)
        and isinstance(values, list)
        and all(type(width) is int and width > 0 for width in widths)
        and sum(widths) == len(values)
        and all(value in (1, -1) for value in values)
    ):
        raise ModelError(
            f"sign_values in {own.source} must be 1 or -1 for each column of sign_widths: "
            "get an undamaged checkpoint"
        )
    text = "".join("+" if value > 0 else "-" for value in values)
    stops = accumulate(widths)
    return {str(n): text[stop - n : stop] for n, stop in zip(widths, stops, strict=True)}
