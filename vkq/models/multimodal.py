"""The language model inside a checkpoint that also sees images. The rest is left out."""

from vkq.checkpoints import Layout
from vkq.checkpoints.config import Config

_TOWERS = ("vision_tower.", "multi_modal_projector.")

LANGUAGE_MODEL = Layout(
    # Published checkpoints have the first form; transformers' own modules have the second.
    prefixes={"language_model.": "", "model.language_model.": "model."},
    skipped_prefixes=(*_TOWERS, *(f"model.{tower}" for tower in _TOWERS)),
)


def text_config(config: Config, tied: bool = True) -> Config:
    """The language model's config. The outer config may tie the head too; `tied` is its default."""
    text = config.section("text_config")
    tied = config.flag("tie_word_embeddings", tied) or text.flag("tie_word_embeddings", False)
    return text.with_values(tie_word_embeddings=tied)
