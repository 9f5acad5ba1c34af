"""One suite for the stacks of every back end. Expected values are the input's bits, and NumPy in float64."""

import ctypes
import dataclasses
import functools
import mmap

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import unweight
from tests.unweight.matrices import BF16, bits, every_pattern, outliers, quantized, realistic, weights_of
from tests.unweight.test_backends import BACKENDS, assert_is_product
from unweight import Quantized, stacks
from unweight.backend import Backend
from unweight.formats import CODED, INT4

COUNT, ROWS = 4, 24
KINDS = {  # how a member is drawn, its shape, and whether it is compressed
    "coded": (outliers, (120, 255), True),
    "dense": (outliers, (128, 128), False),
    "float16": (lambda random, shape: random.standard_normal(shape).astype(np.float16), (3, 130), False),
    "int4": (quantized, (120, 736), True),
    "int4 with dense scales": (quantized, (64, 96), False),
}
NATIVE = [each for each in BACKENDS if each.id.startswith(("reference", "cpu"))]
CASES = [
    pytest.param(*each.values, kind, id=f"{each.id}-{kind}", marks=each.marks)
    for each in BACKENDS
    for kind in KINDS
    if each.id != "gpu-reference" or kind == "int4"  # the rest would repeat the reference
]


@functools.cache
def members_of(kind):
    (draw, shape, _), random = KINDS[kind], np.random.default_rng(0)
    return [draw(random, shape) for _ in range(COUNT)]


@functools.cache
def stack_of(kind, backend):
    """The reference's coder takes seconds to compile, and cpu/ shows that the CPU's writes the same bytes."""
    compress = KINDS[kind][2]
    coder = unweight.backend_for() if compress and backend == Backend() else backend
    return unweight.encode_stack(members_of(kind), compress=compress, backend=coder).with_backend(backend)


def x_for(stack, rows=ROWS, dtype=BF16):
    return np.random.default_rng(1).standard_normal((rows, stack.shape[1])).astype(dtype)


def assert_is_grouped_product(result, x, members, sizes):
    *groups, rest = np.split(np.asarray(result), np.cumsum(sizes))
    assert result.dtype == np.float32 and result.shape == (len(x), members[0].shape[0])
    for group, own, member in zip(groups, np.split(x, np.cumsum(sizes)), members, strict=False):
        if len(group):
            assert_is_product(group, own, weights_of(member))
    assert not rest.any()


def assert_same_bits(found, expected):
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(bits(a), bits(b)), found, expected)


@pytest.mark.parametrize(("backend", "kind"), CASES)
def test_each_group_meets_its_member_and_the_rest_is_zero(backend, kind):
    stack = stack_of(kind, backend)
    assert (stack.count, stack.shape, stack.compressed) == (COUNT, *KINDS[kind][1:])
    assert stack.quantized == kind.startswith("int4")
    for sizes in ([1, 0, 17, 2], [6, 6, 5, 7], [0, 0, 0, 0])[: 1 if backend.name == "hopper" else None]:
        x = x_for(stack)
        x[sum(sizes) :] = np.nan
        assert_is_grouped_product(
            unweight.grouped_matmul(x, stack, np.array(sizes)), x, members_of(kind), sizes
        )


@pytest.mark.parametrize("backend", NATIVE)
def test_long_groups_of_float32_rows_are_not_rounded(backend):
    kind, sizes = "int4 with dense scales", [3, 290, 0, 130]
    stack = stack_of(kind, backend)
    x = x_for(stack, 424, np.float32)
    assert_is_grouped_product(unweight.grouped_matmul(x, stack, np.array(sizes)), x, members_of(kind), sizes)


@pytest.mark.parametrize("kind", KINDS)
def test_a_member_comes_back_bit_for_bit(kind):
    stack = stack_of(kind, unweight.backend_for())
    for index, member in enumerate(members_of(kind)):
        assert_same_bits(unweight.decode_member(stack, index), member)


def test_every_bit_pattern_survives_as_a_scale_and_as_a_weight():
    scales = every_pattern(rows=1024)
    stack = unweight.encode_stack([Quantized(np.zeros((len(scales), 4096), np.int32), scales)])
    assert stack.compressed
    assert_same_bits(unweight.decode_member(stack, 0).scales, scales)
    noise = every_pattern(rows=0).reshape(COUNT, 128, 128)
    stack = unweight.encode_stack(noise, compress=False, backend=Backend())
    assert_same_bits([unweight.decode_member(stack, index) for index in range(COUNT)], list(noise))


@pytest.mark.optimized
@pytest.mark.transformers
@pytest.mark.parametrize("backend", NATIVE)
def test_int4_weights_are_those_of_compressed_tensors(backend):
    """Every code with every significand, over most of the exponents."""
    import torch
    from compressed_tensors.compressors.pack_quantized import PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

    random = np.random.default_rng(0)
    exponents = np.linspace(10, 250, 192).astype(np.uint16).reshape(-1, 1)
    scales = exponents << 7 | np.arange(384, dtype=np.uint16).reshape(192, 2) % 128
    scales[::5] |= 0x8000
    codes = np.tile(np.array([0x76543210, 0xFEDCBA98], np.uint32).view(np.int32), (192, 4))
    codes[:, 2::4] = random.integers(-(2**31), 2**31, (192, 2))
    stored = {
        "weight_packed": torch.from_numpy(codes),
        "weight_scale": torch.from_numpy(scales.view(np.int16)).view(torch.bfloat16),
        "weight_shape": torch.tensor([192, 64]),
    }
    weights = QuantizationArgs(num_bits=4, type="int", symmetric=True, strategy="group", group_size=32)
    scheme = QuantizationScheme(targets=["Linear"], weights=weights)
    expected = PackedQuantizationCompressor.decompress(stored, scheme)["weight"]
    assert expected.dtype == torch.bfloat16

    stack = unweight.encode_stack([Quantized(codes, scales.view(BF16))], compress=False, backend=backend)
    found = unweight.grouped_matmul(np.eye(64, dtype=BF16), stack, np.array([64]))
    np.testing.assert_array_equal(found.T, expected.float().numpy())


def touched_pages(memory):
    pages = np.zeros(len(memory) // mmap.PAGESIZE, np.uint8)
    start, out = (ctypes.c_void_p(array.ctypes.data) for array in (memory, pages))
    assert ctypes.CDLL(None).mincore(start, ctypes.c_size_t(len(memory)), out) == 0
    return pages & 1


@pytest.mark.parametrize("kind", ["coded", "dense", "int4"])
@pytest.mark.parametrize("backend", NATIVE)
def test_a_member_without_rows_is_never_read(backend, kind):
    """The stack lies in fresh memory, where the system knows which pages have been touched."""
    stack = stack_of(kind, backend)
    name = max(stack.arrays, key=lambda name: stack.arrays[name].nbytes)
    encoded = np.asarray(stack.arrays[name])
    memory = np.frombuffer(mmap.mmap(-1, encoded.nbytes + -encoded.nbytes % mmap.PAGESIZE), np.uint8)
    placed = memory[: encoded.nbytes].view(encoded.dtype).reshape(encoded.shape)
    placed[[0, 3]] = encoded[[0, 3]]
    lazy = dataclasses.replace(stack, arrays=stack.arrays | {name: jax.device_put(placed)})
    assert lazy.arrays[name].unsafe_buffer_pointer() == memory.ctypes.data
    between = slice(encoded[0].nbytes // mmap.PAGESIZE + 1, 3 * encoded[0].nbytes // mmap.PAGESIZE)

    x, sizes = x_for(stack), np.array([1, 0, 0, 20])
    assert_is_grouped_product(unweight.grouped_matmul(x, lazy, sizes), x, members_of(kind), sizes)
    assert between.stop > between.start and not touched_pages(memory)[between].any()
    unweight.grouped_matmul(x, lazy, np.array([0, 1, 1, 0])).block_until_ready()
    assert touched_pages(memory)[between].all()


@pytest.mark.optimized
@pytest.mark.parametrize("int4", [False, True])
def test_a_full_size_stack_takes_twelve_bits_and_no_copy(int4):
    stack = stacks.abstract(384, (2048, 7168), BF16, unweight.backend_for(), 0, INT4 if int4 else CODED)
    assert 8 * stack.nbytes / (384 * 2048 * 7168) < (4 + 12.2 / 32 if int4 else 12.2)
    x, sizes = jax.ShapeDtypeStruct((8, 7168), BF16), jax.ShapeDtypeStruct((384,), jnp.int32)
    program = unweight.grouped_matmul.lower(x, stack, sizes).compile()
    assert program.memory_analysis().temp_size_in_bytes < stack.nbytes / 20


def test_the_member_with_the_most_escapes_decides_the_room():
    random = np.random.default_rng(0)
    usual, dead = realistic(random, (2, 250, 383))
    dead[:4] = (2.0 ** random.integers(-100, -20, (4, 383))).astype(BF16)
    small, large = unweight.encode_stack([usual, usual]), unweight.encode_stack([usual, dead])
    assert stacks.abstract(2, usual.shape, BF16, small.backend, 0).nbytes == small.nbytes < large.nbytes
    assert large.compressed
    assert_same_bits(unweight.decode_member(large, 1), dead)


def test_shards_are_joined_along_the_members_and_cut_again():
    members, devices = members_of("int4"), jax.devices()[2:4]
    planned = stacks.abstract(2, members[0].shape, BF16, unweight.backend_for(), 24, INT4)
    shards = [stacks.encode_as(members[2 * i :][:2], planned, device) for i, device in enumerate(devices)]
    mesh, cut = jax.sharding.Mesh(devices, "experts"), jax.P("experts")

    def join(*parts):
        shape = (COUNT, *parts[0].shape[1:])
        return jax.make_array_from_single_device_arrays(shape, jax.NamedSharding(mesh, cut), list(parts))

    x, sizes = x_for(planned), np.array([5, 7, 1, 9])
    multiply = jax.shard_map(unweight.grouped_matmul, mesh=mesh, in_specs=cut, out_specs=cut, check_vma=False)
    assert_is_grouped_product(jax.jit(multiply)(x, jax.tree.map(join, *shards), sizes), x, members, sizes)


def test_sizes_that_do_not_fit_are_cut():
    stack = stack_of("dense", unweight.backend_for())
    result = unweight.grouped_matmul(x_for(stack), stack, np.array([-3, 20, 2**31 - 1, 2**31 - 1]))
    assert_is_grouped_product(result, x_for(stack), members_of("dense"), [0, 20, 4, 0])


def test_bad_arguments_are_named():
    stack, (w, *_), (q, *_) = stack_of("dense", Backend()), members_of("dense"), members_of("int4")
    x, sizes = x_for(stack), np.ones(COUNT, np.int32)
    for error, said, function, *arguments in [
        (ValueError, "at least one member", unweight.encode_stack, []),
        (ValueError, r"member 1 is bfloat16 \(64, 128\)", unweight.encode_stack, [w, w[:64]]),
        (ValueError, "member 1 is INT4", unweight.encode_stack, [w, q]),
        (ValueError, "expected a matrix", unweight.encode_stack, w),
        (TypeError, "not float64", unweight.encode_stack, np.zeros((2, 4, 4))),
        (TypeError, "bfloat16 scales", unweight.encode_stack, [Quantized(q.codes, q.scales.astype("f2"))]),
        (ValueError, "in / 32", unweight.encode_stack, [Quantized(q.codes, q.scales[:, 1:])]),
        (IndexError, "4 members", unweight.decode_member, stack, COUNT),
        (ValueError, "last axis of 128", unweight.grouped_matmul, x[:, 1:], stack, sizes),
        (ValueError, "rows, in", unweight.grouped_matmul, x[0], stack, sizes),
        (ValueError, "4 members", unweight.grouped_matmul, x, stack, sizes[1:]),
        (TypeError, "integers", unweight.grouped_matmul, x, stack, sizes / 2),
    ]:
        with pytest.raises(error, match=said):
            function(*arguments)
