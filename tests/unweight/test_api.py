import jax
import jax.numpy as jnp
import numpy as np
import pytest

import unweight
from infire_jax.checkpoint import locate, open_tensors
from tests.unweight.matrices import BF16, bits, realistic

W = realistic(np.random.default_rng(0), (128, 64))


def test_every_tensor_of_a_real_model_comes_back():
    tensors = open_tensors(locate("HuggingFaceTB/SmolLM2-135M-Instruct"))
    assert len(tensors.infos) == 272
    for name in tensors.infos:
        w = np.atleast_2d(tensors.read(name))
        packed = unweight.encode(w)
        assert packed.compressed == (len(w) > 1), name
        assert np.array_equal(bits(unweight.decode(packed)), bits(w)), name


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.float32])
def test_the_result_has_the_shape_and_dtype_of_the_plain_product(dtype):
    x = jnp.ones(64, dtype)
    result, expected = unweight.matmul(x, unweight.encode(W)), jax.eval_shape(lambda: x @ W.T)
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)


def test_matmul_can_be_mapped():
    x, packed = np.random.default_rng(0).standard_normal((3, 2, 64), np.float32), unweight.encode(W)
    mapped = jax.vmap(unweight.matmul, (0, None))(x, packed)
    np.testing.assert_allclose(mapped, x @ W.astype(np.float32).T, atol=1e-5)


@pytest.mark.parametrize("shape", [(0, 8), (8, 0)])
def test_an_empty_matrix_works(shape):
    packed = unweight.encode(np.zeros(shape, BF16))
    assert unweight.decode(packed).shape == shape
    np.testing.assert_array_equal(
        unweight.matmul(np.ones((2, shape[1]), np.float32), packed), np.zeros((2, shape[0]))
    )


def test_a_matrix_stays_on_its_device():
    device = jax.devices()[3]
    packed = unweight.encode(jax.device_put(W, device))
    assert all(leaf.devices() == {device} for leaf in jax.tree.leaves(packed))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: unweight.encode(np.zeros((2, 2))), TypeError, "not float64"),
        (lambda: unweight.encode(W[0]), ValueError, "expected a matrix"),
        (lambda: jax.jit(unweight.encode)(W), TypeError, "under jit"),
        (lambda: unweight.matmul(jnp.ones(63), unweight.encode(W)), ValueError, "last axis of 64"),
        (lambda: unweight.matmul(jnp.ones(64, int), unweight.encode(W)), TypeError, "not int32"),
        (lambda: unweight.lookup(unweight.encode(W), 0.5), TypeError, "must be integers"),
        (lambda: unweight.backend_for(name="hopper"), ValueError, "choose from .*reference"),
    ],
)
def test_a_mistake_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.optimized
def test_the_reference_expands_one_block_at_a_time_however_deep_the_model():
    planned = unweight.plan(
        realistic(np.random.default_rng(0), (2048, 2048)), backend=unweight.backend_for(name="reference")
    )

    def scratch(depth):
        def chain(x, matrices):
            for matrix in matrices:
                x = unweight.matmul(x, matrix)
            return x

        compiled = jax.jit(chain).lower(jax.ShapeDtypeStruct((1, 2048), BF16), [planned] * depth).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert scratch(8) < scratch(2) + planned.nbytes / 8
