"""Tokenizers and templates for each dialect, and models that say what a test tells them to."""

from types import SimpleNamespace

import numpy as np
import tokenizers
from tokenizers import AddedToken, decoders, models, pre_tokenizers

from toy_backend import VOCABULARY, toy_engine
from vkq.api.model import Model
from vkq.text.bpe import BYTE_OF_LETTER
from vkq.text.chat_template import ChatTemplate
from vkq.text.tokenizer import Tokenizer

END = "<|stop|>"
# It shows all that it is given. A comment in it names the markers that give a dialect away.
_TEMPLATE = (
    "{# SIGNS #}{% if tools %}tools:{{ tools | tojson }}\n{% endif %}"
    "{% for m in messages %}{{ m.role }}:{{ m.reasoning_content }}{{ m.content }}"
    "CALLS<|stop|>{% endfor %}"
    "{% if enable_thinking is defined %}think={{ enable_thinking }} {% endif %}"
    "{{ reasoning_effort }}{{ extra }}assistant:"
)
_CALLS = "{% for call in m.tool_calls %}{{ call | tojson }}{% endfor %}"
_THINK = ("<think>", "</think>")
MARKERS = {
    "hermes": ("<tool_call>", "</tool_call>", *_THINK),
    "xml": ("<tool_call>", "</tool_call>", *_THINK),
    "granite": ("<|tool_call|>",),
    "llama": (),
    "mistral list": ("[TOOL_CALLS]",),
    "mistral": ("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"),
    "gemma": ("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"),
    "lfm2": ("<|tool_call_start|>", "<|tool_call_end|>", *_THINK),
    "harmony": ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"),
}
_OTHER_SIGNS = {"xml": "<parameter=", "llama": "ipython"}


def template_of(dialect, writes_calls=True):
    signs = " ".join([*MARKERS[dialect], _OTHER_SIGNS.get(dialect, "")])
    return _TEMPLATE.replace("SIGNS", signs).replace("CALLS<", _CALLS * writes_calls + "<")


def tokenizer_of(dialect="hermes", markers="special", template=None):
    """Each byte is the token of its own value. Markers are "special", "added" or "text"."""
    core = tokenizers.Tokenizer(models.BPE(dict(BYTE_OF_LETTER), []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens([END])
    if markers != "text":
        special = markers == "special"
        core.add_tokens(
            [AddedToken(m, special=special, normalized=False) for m in MARKERS[dialect]]
        )
    source = template_of(dialect) if template is None else template
    return Tokenizer(core, None, frozenset([256]), ChatTemplate(source, {}))


class Script:
    """A toy engine's rule. It answers each prompt with `text`, and keeps the last prompt."""

    def __init__(self, tokenizer):
        self.text, self.prompt, self.tokenizer = "", "", tokenizer
        self.engine = toy_engine(2, self._next, context=4000, max_rows=4000)
        self.engine.runner.logits = self._logits

    def _logits(self, rows):
        """The scripted token leads by far, so only a grammar or a bias brings in another."""
        runner, logits = self.engine.runner, np.zeros((len(rows), VOCABULARY), np.float32)
        step, running = runner.steps[-1], self.engine.scheduler.running
        for out, row in zip(logits, rows, strict=True):
            request = next(r for r, slot in running.items() if slot.sequence == step.sequences[row])
            out[self._next(request.tokens, request.sampling.seed)] = 50
        return logits

    def _next(self, history, seed):
        said = self.tokenizer.encode(self.text + END)
        request = next(r for r in self.engine.scheduler.running if r.sampling.seed == seed)
        start = request.__dict__.setdefault("script_start", len(request.tokens))
        self.prompt = self.tokenizer.spell(history[:start])
        return said[min(len(history) - start, len(said) - 1)]


def model_of(engine, tokenizer):
    backend = SimpleNamespace(name="toy", device="toy")
    loader = SimpleNamespace(
        engine=engine, tokenizer=tokenizer, backend=backend, close=engine.close
    )
    loader.context, loader.bits_per_weight = engine.context, 0
    return Model(loader)
