"""Finds the drafter that `draft` asks for, and joins it to the model's graph."""

import logging
import os
from dataclasses import dataclass, replace

import numpy as np

from vkq.api.options import DRAFT_KINDS, Options
from vkq.backends.base import Backend
from vkq.checkpoints import Checkpoint
from vkq.errors import InputError, ModelError
from vkq.graph.graph import Block, Drafter, Graph
from vkq.graph.ops import Matmul, Value
from vkq.models import build_graph, build_mtp, open_checkpoint
from vkq.quantize.options import Progress, QuantizeOptions
from vkq.quantize.rtn import AS_STORED

_MAX_PADDING = 1024  # rows by which the tables of one tokenizer may differ
_COMPARED_TOKENS = 200


@dataclass(frozen=True)
class StoredDrafter:
    """A drafter as its checkpoint has it."""

    drafter: Drafter
    checkpoint: Checkpoint

    def joined(self, graph: Graph) -> Graph:
        drafter = self.drafter
        if drafter.links:
            drafter = replace(drafter, graph=_with_tables_of(graph, drafter.graph))
        max_context = min(graph.max_context, drafter.graph.max_context)
        return replace(graph, drafter=drafter, max_context=max_context)

    def quantized(self, graph: Graph, options: Options, progress: Progress) -> "StoredDrafter":
        """An MTP head is quantized as its model was, to `graph`. A draft model runs as stored."""
        own, checkpoint, wanted = self.drafter.graph, self.checkpoint, QuantizeOptions()
        # An MTP head has fewer matrices than any model, so its entry in the cache is its own.
        if self.drafter.links:
            own, wanted = _with_tables_of(graph, own), replace(options, head_bits=AS_STORED)
        with checkpoint.watched():
            own = wanted.quantize(own, checkpoint.fingerprint, progress, checkpoint.origin)
        return replace(self, drafter=replace(self.drafter, graph=own))


def open_drafter(
    draft: str | os.PathLike[str], checkpoint: Checkpoint, graph: Graph, backend: Backend
) -> StoredDrafter | None:
    """None where drafts come from prompt lookup, or from nowhere."""
    is_taken = getattr(backend, "takes_drafters", False)
    if draft in ("none", "lookup") or (draft == "auto" and not is_taken):
        return None
    if not is_taken:
        raise InputError(f"the {backend.name} backend runs no drafter: use --draft lookup")
    if draft not in DRAFT_KINDS:
        return _draft_model(draft, checkpoint, graph)
    try:
        mtp = build_mtp(checkpoint, graph)
    except ModelError as error:
        if draft == "mtp":
            raise
        logging.getLogger("vkq").warning("the MTP head is left out, as %s", error)
        return None
    if mtp is None and draft == "mtp":
        raise ModelError(
            "this model has no MTP head that vkq runs: use --draft lookup, or a draft model"
        )
    return StoredDrafter(mtp, checkpoint) if mtp else None


def _draft_model(name: str | os.PathLike[str], model: Checkpoint, graph: Graph) -> StoredDrafter:
    try:
        checkpoint = open_checkpoint(name)
        own = build_graph(checkpoint)
    except ModelError as error:
        error.args = (f"draft is not {', '.join(DRAFT_KINDS)} or a model that opens: {error}",)
        raise
    sizes = own.vocabulary, graph.vocabulary
    if max(sizes) - min(sizes) > _MAX_PADDING or not _spell_alike(checkpoint, model, min(sizes)):
        raise ModelError(
            f"the draft model {name} has another vocabulary: use a smaller model of the same family"
        )
    return StoredDrafter(Drafter(_with_vocabulary(own, graph.vocabulary)), checkpoint)


def _spell_alike(first: Checkpoint, second: Checkpoint, size: int) -> bool:
    """Whether nine in ten of some tokens do. A family's models differ in a few special ones."""
    if not (first.tokenizer and second.tokenizer):
        return True
    tokens = np.linspace(0, size - 1, _COMPARED_TOKENS, dtype=int).tolist()
    same = sum(first.tokenizer.spell([t]) == second.tokenizer.spell([t]) for t in tokens)
    return same >= 0.9 * len(tokens)


def _with_tables_of(model: Graph, mtp: Graph) -> Graph:
    tables = dict(zip(mtp.vocabulary_projections(), model.vocabulary_projections(), strict=True))
    return mtp.map_projections(lambda projection: tables.get(projection, projection))


def _with_vocabulary(graph: Graph, size: int) -> Graph:
    """Cuts or pads the tables, so that each of two models can take every token of the other."""
    if graph.vocabulary == size:
        return graph
    tables = {
        table: table.take_rows(np.arange(size).clip(max=table.rows - 1))
        for table in graph.vocabulary_projections()
    }
    if not all(tables.values()):
        raise ModelError(
            f"the draft model's tables cannot be given {size} rows: use its float files"
        )
    graph = graph.map_projections(lambda projection: tables.get(projection) or projection)
    ops = graph.head.ops
    wide = {op.out: Value(size) for op in ops[ops.index(graph.head.find(Matmul)[-1]) :]}
    rewired = (
        replace(op, inputs=tuple(wide.get(v, v) for v in op.inputs), out=wide.get(op.out, op.out))
        for op in ops
    )
    return replace(graph, head=Block(tuple(rewired)))
