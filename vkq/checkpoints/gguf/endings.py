"""The tokens at which llama.cpp ends a generation.

A file has room for few of them, so the others are known only by their spelling.
"""

from collections.abc import Collection, Mapping

_ENDINGS = {
    *("</s>", "<eos>", "[EOS]", "<|endoftext|>", "<|end_of_text|>", "<｜end▁of▁sentence｜>"),
    *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<EOT>", "_<EOT>", "[EOT]", "[e~["),
    *("<|im_end|>", "<|ifm|im_end|>", "<|end|>", "<end_of_turn>", "<end_of_utterance>", "<turn|>"),
    *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<|tool_response>"),
}
# A code model that writes one of these has finished its file. Spellings serve where no key does.
FILL_IN_ENDINGS = {
    "fim_pad": {"<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"},
    "fim_rep": {"<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"},
    "fim_sep": {"<|file_sep|>", "<|plamo:file_separator|>"},
}


def find_endings(vocabulary: Collection[str], named: Mapping[str, str]) -> set[str]:
    """`named` has the tokens that the file's keys name, by role."""
    spellings = _ENDINGS.union(
        *(known for role, known in FILL_IN_ENDINGS.items() if f"{role}_token" not in named)
    )
    endings = {token for token in spellings if token in vocabulary}
    roles = (f"{role}_token" for role in ("eos", "eot", "eom", *FILL_IN_ENDINGS))
    endings |= {named[role] for role in roles if role in named}
    if endings & {"<|call|>", "<|calls|>"} and endings & {"<|return|>", "<|flush|>"}:
        endings.discard("<|end|>")  # in Harmony it ends a message, and an answer has several
    if "<|tool_response>" in endings:
        endings.discard("</s>")  # in Gemma 4 it is HTML
    return endings
