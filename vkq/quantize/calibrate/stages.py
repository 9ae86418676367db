"""Calibration's stages, from the text to the fitted model, with what each keeps in the cache."""

import hashlib
import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from vkq.backends.base import Backend
from vkq.checkpoints import Checkpoint
from vkq.checkpoints.safetensors.tokenizer_files import tokenizer_files
from vkq.errors import DeviceError, InputError
from vkq.files import cache_dir
from vkq.graph.graph import Graph
from vkq.quantize import cache, quantize_graph
from vkq.quantize.calibrate import text as texts
from vkq.quantize.calibrate.device import Device
from vkq.quantize.calibrate.layers import quantize_layers
from vkq.quantize.calibrate.output import Output
from vkq.quantize.calibrate.planning import Planner
from vkq.quantize.calibrate.statistics import output_fishers
from vkq.quantize.options import Progress

_METHOD_VERSION = 6  # raise it with any change to what is cached or resumed
_HEAD_BITS = 8

Bars = Callable[[str], AbstractContextManager[Progress]]  # a progress bar for each label

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Stages:
    checkpoint: Checkpoint
    planner: Planner
    output: Output
    seed: int
    learn: bool
    bars: Bars

    def sampled_text(self, backend: Backend, tokens: int) -> texts.Text:
        tokenizer = self.checkpoint.tokenizer
        vocabulary = tokenizer and tokenizer_files(tokenizer)
        path = self._cache_path(backend.name, backend.device, tokens, vocabulary)
        if found := cache.read(path):
            return texts.Text(found[1]["chunks"])
        with self.bars("Sampling calibration text") as report:
            try:
                graph = self.planner.graph
                text = texts.sample(graph, backend, tokenizer, tokens, self.seed, report)
            except (DeviceError, InputError) as error:  # a small device may not take the batch
                raise DeviceError(
                    f"cannot sample calibration text on {backend.device} ({error}): "
                    "give --calibration FILE, or use --backend numpy"
                ) from None
        cache.try_to_write(path, None, {"chunks": text.chunks}, "the calibration text")
        return text

    def calibrated(self, device: Device, chunks: np.ndarray) -> Graph:
        with np.errstate(all="ignore"):  # overflow is reported where it reaches a projection
            try:
                return self._calibrated(device, chunks)
            except device.out_of_memory:
                _log.warning("one layer does not fit %s, so the CPU begins again", device.name)
            return self._calibrated(device.on_cpu(self.learn), chunks)

    def _calibrated(self, device: Device, chunks: np.ndarray) -> Graph:
        planner, graph, checkpoint = self.planner, self.planner.graph, self.checkpoint
        # Each device rounds in its own way, and a seed must repeat its model.
        inputs = chunks.tobytes(), device.name, planner.estimate_settings
        with self.bars("Measuring sensitivity") as report:
            path = self._cache_path(*inputs)
            floats, recipes = planner.recipes(device, chunks, self.seed, path, report)
        fishers = self._fishers(device, chunks) if self.learn and recipes else []
        with self.bars("Quantizing the embedding") as report:
            start = quantize_graph(
                graph,
                fingerprint=checkpoint.fingerprint,
                head_bits=planner.options.head_bits or _HEAD_BITS,
                report=report,
                origin=checkpoint.origin,
            )
        with self.bars("Quantizing") as report, self.output.explained():
            work = self.output.work / self._key(*inputs, planner.settings, self.learn)
            return quantize_layers(device, floats, start, chunks, recipes, fishers, work, report)

    def _fishers(self, device: Device, chunks: np.ndarray) -> list[np.ndarray]:
        graph, path = self.planner.graph, self._cache_path(chunks.tobytes(), device.name)
        if found := cache.read(path):
            return [found[1][str(at)] for at in range(len(graph.layers))]
        with self.bars("Weighing the layers' outputs") as report:
            fishers = output_fishers(device, graph, chunks, self.seed, report)
        by_name = {str(at): fisher for at, fisher in enumerate(fishers)}
        cache.try_to_write(path, None, by_name, "the layers' Fisher information")
        return fishers

    def _key(self, *inputs: object) -> str:
        whole = _METHOD_VERSION, self.checkpoint.fingerprint, self.seed, inputs
        return hashlib.sha256(ascii(whole).encode()).hexdigest()[:32]

    def _cache_path(self, *inputs: object) -> Path:
        return cache_dir() / "calibration" / f"{self._key(*inputs)}.safetensors"
