"""The C++ codec with damaged weights and damaged arrays. `make sanitize` shows what would not crash here."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import unweight
from tests.mutations import NUMBERS, damaged, fuzz
from tests.unweight.matrices import BF16, bits, outliers
from tests.unweight.test_stacks import stack_of, x_for
from unweight import cpu
from unweight.layouts.panels import TABLE_WORDS

W = outliers(np.random.default_rng(0), (120, 255))
X = np.random.default_rng(1).standard_normal((20, 255)).astype(BF16)


@pytest.fixture(params=cpu.paths())
def backend(request):
    return cpu.Cpu(path=request.param)


def with_index(packed, data):
    index = np.frombuffer(data, np.uint32).reshape(packed.arrays["index"].shape)
    return dataclasses.replace(packed, arrays=packed.arrays | {"index": index})


def damaged_index(rng, packed):
    """The table, the panels' starts and the escapes."""
    index = np.array(packed.arrays["index"])
    if rng.random() < 0.3:
        return damaged(rng, index.tobytes()).ljust(index.nbytes, b"\xff")[: index.nbytes]
    for _ in range(rng.randrange(1, 4)):
        at = rng.choice((TABLE_WORDS + rng.randrange(3), rng.randrange(index.size)))
        index.flat[at] = rng.choice((*NUMBERS, index.shape[-1], rng.getrandbits(32))) % 2**32
    return index.tobytes()


def test_weights_with_any_damage_come_back_bit_for_bit(backend):
    layout = backend.coded(W.size)
    packed = dataclasses.replace(unweight.encode(W, backend=backend), layout=layout)
    there_and_back = jax.jit(
        lambda w: unweight.decode(dataclasses.replace(packed, arrays=backend.encode(w, layout)))
    )

    def read(data):
        w = np.frombuffer(data, BF16).reshape(W.shape)
        assert bits(there_and_back(w)).tobytes() == data

    def mutate(rng):
        return (damaged(rng, W.tobytes()) + rng.randbytes(W.nbytes))[: W.nbytes]

    read(W.tobytes())
    assert fuzz(mutate, read, (), 100)["read"]


def test_a_matrix_with_a_damaged_index_is_read_within_its_arrays(backend):
    packed = unweight.encode(W, backend=backend)
    uses = jax.jit(lambda w: (unweight.decode(w), *(unweight.matmul(x, w, jnp.float32) for x in (X[:1], X))))

    def read(data):
        # The index holds only high bytes.
        assert np.array_equal(
            bits(jax.block_until_ready(uses(with_index(packed, data)))[0]) & 255, bits(W) & 255
        )

    read(np.asarray(packed.arrays["index"]).tobytes())
    assert fuzz(lambda rng: damaged_index(rng, packed), read, (), 100)["read"]


def test_damage_to_one_int4_members_index_spoils_no_other_member(backend):
    stack = stack_of("int4", backend)
    x, sizes, multiply = x_for(stack), np.array([3, 1, 0, 20]), jax.jit(unweight.grouped_matmul)
    index, expected = np.asarray(stack.arrays["index"]), bits(multiply(x, stack, sizes))
    multiply(x, with_index(stack, index.tobytes()), sizes)

    def read(data):
        found = multiply(x, with_index(stack, index[:-1].tobytes() + data), sizes)
        assert np.array_equal(bits(found)[:4], expected[:4])

    last = dataclasses.replace(stack, arrays={"index": index[-1]})
    assert fuzz(lambda rng: damaged_index(rng, last), read, (), 100)["read"]


@pytest.mark.parametrize("starts", [(0, 2**31 - 1, 2**31 - 1), (2**31, 0, 5)], ids=["beyond", "before"])
def test_starts_that_point_outside_the_escapes_are_not_followed(backend, starts):
    packed = unweight.encode(W, backend=backend)
    index = np.array(packed.arrays["index"])
    index[TABLE_WORDS:] = 0  # escapes of the first line, so that nothing but the list's end stops the reader
    index[TABLE_WORDS : TABLE_WORDS + 3] = starts
    found = bits(unweight.decode(with_index(packed, index.tobytes())))
    np.testing.assert_array_equal(found & 255, bits(W) & 255)
