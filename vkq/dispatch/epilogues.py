"""What kernels are told of the work that ends a product. It is the same on every device."""

from vkq.graph.ops import Activate, Add, Finish, Gate, Heads, Value

_STORE, _ADD, _GATE, _GATE_PAIRS, _HEADS, _ACTIVATE = range(6)
_ACTIVATIONS = {"silu": 0, "relu2": 1, "gelu_tanh": 2}


def epilogue_constants(finish: Finish) -> dict[str, int]:
    match finish:
        case Add():
            return {"EPILOGUE": _ADD}
        case Activate(activation):
            return {"EPILOGUE": _ACTIVATE, "ACTIVATION": _ACTIVATIONS[activation]}
        case Gate(activation, gate):
            return {
                "EPILOGUE": _GATE if gate else _GATE_PAIRS,
                "ACTIVATION": _ACTIVATIONS[activation],
            }
        case Heads(layer):
            return {"EPILOGUE": _HEADS, "QUERY_HEADS": layer.heads, "KV_HEADS": layer.kv_heads}
    return {"EPILOGUE": _STORE}


def operand_of(finish: Finish) -> Value | None:
    """The residual or the gate."""
    match finish:
        case Add(operand) | Gate(_, Value() as operand):
            return operand
    return None


def heads_before(finish: Heads) -> int:
    """Queries come first, then keys, then values."""
    layer = finish.layer
    return {"k": layer.heads, "v": layer.heads + layer.kv_heads}.get(finish.part, 0)
