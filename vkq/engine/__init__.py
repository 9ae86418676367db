"""Generates tokens from tokens: the KV cache's pages, batching, speculation and perplexity."""

from vkq.engine.engine import Engine

__all__ = ["Engine"]
