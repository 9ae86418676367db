"""The forms in which models write tool calls."""

from collections.abc import Collection

from vkq.text.dialects.gemma import Gemma
from vkq.text.dialects.harmony import Harmony
from vkq.text.dialects.json_calls import Dialect, Granite, Llama
from vkq.text.dialects.mistral import Mistral, MistralList
from vkq.text.dialects.pythonic import Pythonic
from vkq.text.dialects.xml_calls import Xml

# A template that has all of these strings speaks the dialect. The first match holds.
_SIGNS: list[tuple[type[Dialect], tuple[str, ...]]] = [
    (Harmony, ("<|channel|>", "<|message|>")),
    (Gemma, ("<|tool_call>",)),
    (Xml, ("<tool_call>", "<parameter=")),
    (Pythonic, ("<|tool_call_start|>",)),
    (Mistral, ("[TOOL_CALLS]", "[ARGS]")),
    (MistralList, ("[TOOL_CALLS]",)),
    (Dialect, ("<tool_call>",)),
    (Granite, ("<|tool_call|>",)),
    (Llama, ("ipython",)),
]


def find_dialect(template: str, added_tokens: Collection[str]) -> Dialect | None:
    """Some templates never write a call, and then only the vocabulary shows the dialect."""
    for place in (template, added_tokens):
        for dialect, signs in _SIGNS:
            if all(sign in place for sign in signs):
                return dialect()
    return None
