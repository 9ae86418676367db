"""The default kernel for a matmul."""

from dataclasses import replace

import numpy as np

from devices import LARGE
from vkq.backends.spirv.launches import MatmulProblem
from vkq.backends.spirv.tiles import default_config
from vkq.tools.random_weights import Recipe, random_matrix
from vkq.weights.layout import format_of


def test_taller_matrices_leave_the_small_batch_kernel_sooner():
    h100 = replace(LARGE, units=132)
    form = format_of(random_matrix(np.random.default_rng(0), 32, 4096, Recipe.named("bipolar4")))

    def kernel(rows, tokens):
        return default_config(MatmulProblem(rows, form, tokens, 8, False), h100).pipeline

    assert kernel(4096, 128) == kernel(6144, 64) == kernel(128256, 16) == "decode_matrix"
    assert kernel(4096, 512) == kernel(6144, 128) == kernel(28672, 32) == "prefill_matrix"
