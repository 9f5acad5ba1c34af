"""Gated DeltaNet's kernels on a card, against the recurrence in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from infire_jax.kernels.delta_net.check import check_delta_net
from infire_jax.kernels.delta_net.hopper.kernel import HopperDeltaNet
from infire_jax.kernels.delta_net.rule import DeltaShape
from unweight.hopper import Hopper


@pytest.mark.gpu
def test_the_heads_of_qwen3_5_27b_pass_the_start_up_check(backend):
    heads = (1, 1) if backend.interpret else (16, 3)
    kernel = HopperDeltaNet(DeltaShape(*heads, 128, 128, taps=4, epsilon=1e-6), backend.interpret)
    check_delta_net(kernel, np.dtype(jnp.bfloat16), jax.devices()[:1])


@pytest.fixture
def backend(interpret):
    return Hopper(interpret=interpret)
