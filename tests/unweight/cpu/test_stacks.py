"""On the CPU a stack's rows have the bits that a plain matmul gives them."""

import jax.numpy as jnp
import numpy as np
import pytest

import unweight
from tests.unweight.matrices import bits, weights_of
from tests.unweight.test_stacks import members_of, stack_of, x_for
from unweight import cpu
from unweight.backend import Backend


@pytest.mark.parametrize("kind", ["coded", "int4"])
@pytest.mark.parametrize("path", cpu.paths())
def test_a_row_has_the_same_bits_in_any_group_with_any_threads_dense_or_not(path, kind):
    members, alone = members_of(kind), cpu.Cpu(path=path)
    stacks = [stack_of(kind, cpu.Cpu(path=path, threads=3))]
    stacks.append(unweight.encode_stack(members, compress=False, backend=alone))
    x = x_for(stacks[0], 300)
    x[290:] = x[290]  # as padding is
    dense = [unweight.encode(weights_of(member), compress=False, backend=alone) for member in members]
    expected = np.stack([unweight.matmul(x, matrix, jnp.float32) for matrix in dense])
    for stack in stacks:
        for sizes in ([1, 2, 3, 4], [5, 6, 7, 13], [0, 293, 5, 2]):
            owners = np.repeat(np.arange(4), sizes)
            found = unweight.grouped_matmul(x, stack, np.array(sizes))
            np.testing.assert_array_equal(
                bits(found)[: len(owners)], bits(expected[owners, range(len(owners))])
            )


def test_the_int4_encoder_writes_the_bytes_of_the_reference():
    stack = stack_of("int4", unweight.backend_for())
    expected = Backend().encode(members_of("int4")[1], stack.layout)
    assert stack.arrays.keys() == expected.keys() and expected["index"][-stack.layout.capacity :].any()
    for name, array in expected.items():
        np.testing.assert_array_equal(np.asarray(stack.arrays[name])[1], array, err_msg=name)
