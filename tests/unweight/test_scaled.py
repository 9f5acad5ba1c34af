"""FP8 and MXFP4 against transformers' dequantisation, in their layouts and through the CPU's kernels."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import unweight
from tests.quantised import E2M1, E4M3
from unweight import api, cpu, stacks
from unweight.backend import Backend
from unweight.formats import Fp8, Mxfp4
from unweight.scaled import Scaled

BF16, F32 = np.dtype(jnp.bfloat16), np.dtype(np.float32)
BACKENDS = [cpu.Cpu(path=path, threads=2) for path in cpu.paths()]
on_every_path = pytest.mark.parametrize("backend", BACKENDS, ids=lambda backend: backend.path)


def encode(format, w, backend=None):
    shape = (len(w.codes), w.codes.shape[1] * (2 if isinstance(format, Mxfp4) else 1))
    return api.encode_as(w, api.abstract(shape, format.dtype, backend or Backend(), format=format))


def assert_same_bits(found, expected):
    """NaNs need only be NaNs."""
    found, is_nan = np.asarray(found), np.isnan(expected.astype(F32))
    assert found.dtype == expected.dtype and (np.isnan(found.astype(F32)) == is_nan).all()
    assert found[~is_nan].tobytes() == expected[~is_nan].tobytes()


def every_fp8_code(tile):
    """The first 256 rows hold one code each among zeros, and the others all codes but NaN."""
    random, codes = np.random.default_rng(0), np.zeros((384, 256), np.uint8)
    codes[range(256), random.permutation(256)] = range(256)
    finite = np.where(np.arange(256) & 127 == 127, 0, np.arange(256))
    codes[256:] = [np.roll(finite, row) for row in range(128)]
    scales = np.exp(random.uniform(-40, 40, (384 // tile[0], 256 // tile[1]))).astype(F32)
    return Scaled(codes, scales.repeat(tile[0], axis=0))


def every_mxfp4_code():
    """Each scale meets each code, in both nibbles."""
    nibbles = (np.arange(64) // 2 + np.arange(64) % 2 * 5 + np.arange(256)[:, None]).astype(np.uint8) % 16
    scales = np.stack([np.arange(256), np.roll(np.arange(256), 1)], axis=1).astype(np.uint8)
    return Scaled(nibbles[:, 0::2] | nibbles[:, 1::2] << 4, scales), nibbles


def assert_decodes_to(packed, expected):
    assert_same_bits(unweight.decode(packed), expected)
    ids = np.random.default_rng(0).permutation(len(expected))
    assert_same_bits(unweight.lookup(packed, ids), expected[ids])


@pytest.mark.transformers
@pytest.mark.parametrize(("dtype", "tile"), [(BF16, (128, 128)), (F32, (32, 64))])
def test_every_fp8_code_decodes_as_in_transformers(dtype, tile):
    import torch
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    w = every_fp8_code(tile)
    codes, scales = torch.tensor(w.codes).view(torch.float8_e4m3fn), torch.tensor(w.scales[:: tile[0]])
    expected = Fp8Dequantize(None)._dequantize_one(codes, scales, getattr(torch, dtype.name))
    assert_decodes_to(encode(Fp8(dtype, tile, tile), w), expected.float().numpy().astype(dtype))


@pytest.mark.transformers
@pytest.mark.parametrize("dtype", [BF16, F32])
def test_every_mxfp4_code_and_scale_decode_as_in_transformers(dtype):
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    w, _ = every_mxfp4_code()
    blocks, scales = torch.tensor(w.codes).reshape(1, 256, 2, 16), torch.tensor(w.scales)[None]
    expected = convert_moe_packed_tensors(blocks, scales, dtype=getattr(torch, dtype.name))[0].T
    assert_decodes_to(encode(Mxfp4(dtype), w), expected.float().numpy().astype(dtype))


def columns_through_kernels(packed, dtype):
    """The matrix as the loops for many tokens see it, and as those for one do."""
    x = np.eye(packed.shape[1], dtype=dtype)
    one_by_one = jax.jit(lambda x, w: jax.lax.map(lambda row: unweight.matmul(row, w, F32), x))
    return [np.asarray(found).T for found in (unweight.matmul(x, packed, F32), one_by_one(x, packed))]


@on_every_path
@pytest.mark.parametrize(("dtype", "tile"), [(BF16, (128, 128)), (F32, (32, 64))])
def test_the_kernels_multiply_by_each_fp8_code_times_its_scale(backend, dtype, tile):
    w = every_fp8_code(tile)
    expected = w.codes.view(E4M3).astype(F32) * w.scales.repeat(tile[1], axis=1)
    expected[np.isnan(expected).any(axis=1)] = np.nan  # as 0 times NaN is
    assert np.isnan(expected[:, 0]).sum() == 2
    for found in columns_through_kernels(encode(Fp8(BF16, tile, tile), w, backend), dtype):
        np.testing.assert_array_equal(found, expected)


@on_every_path
@pytest.mark.parametrize("dtype", [BF16, F32])
def test_the_kernels_multiply_by_each_mxfp4_code_times_each_scale(backend, dtype):
    w, nibbles = every_mxfp4_code()
    with np.errstate(over="ignore"):
        expected = np.ldexp(E2M1[nibbles], w.scales.repeat(32, axis=1).astype(int) - 127)
    expected[np.abs(expected) < 2.0**-126] = 0  # XLA's threads flush subnormal results, from any format
    for found in columns_through_kernels(encode(Mxfp4(), w, backend), dtype):
        np.testing.assert_array_equal(found, expected)


def drawn(format, shape, seed=0):
    """A matrix and its exact weights. Unlike a sample's, its FP8 scales use all their bits."""
    w, weights = format.sample(np.random.default_rng(seed), shape, F32, outliers=True)
    if isinstance(format, Mxfp4):
        return w, weights.astype(np.float64)
    scales = w.scales * np.float32(1.2345678)
    each = scales.repeat(format.tile[1], axis=1)[:, : shape[1]]
    return Scaled(w.codes, scales), w.codes.view(E4M3).astype(np.float64) * each


RAGGED = pytest.mark.parametrize(
    ("format", "shape"),
    [(Fp8(), (200, 421)), (Fp8(tile=(24, 10)), (70, 205)), (Mxfp4(), (70, 352))],
    ids=["FP8", "FP8 in odd tiles", "MXFP4"],
)


@on_every_path
@RAGGED
def test_a_row_has_the_same_bits_in_any_batch_and_in_a_stack(backend, format, shape):
    (w, weights), (other, _) = drawn(format, shape), drawn(format, shape, seed=1)
    packed, x = encode(format, w, backend), np.random.default_rng(2).normal(size=(300, shape[1])).astype(BF16)
    whole, exact = np.asarray(unweight.matmul(x, packed, F32)), x.astype(np.float64)
    assert (np.abs(whole - exact @ weights.T) <= 2.0**-20 * np.abs(exact) @ np.abs(weights).T).all()

    planned = stacks.abstract(2, shape, BF16, dataclasses.replace(backend, threads=1), format=format)
    stack = stacks.encode_as([other, w], planned, jax.devices()[0])
    for tokens in (1, 2, 3, 5, 7, 20):
        grouped = np.asarray(unweight.grouped_matmul(x[:32], stack, np.array([4, tokens])))
        assert grouped[4 : 4 + tokens].tobytes() == whole[4 : 4 + tokens].tobytes()


@pytest.mark.parametrize(
    ("format", "shape"), [(Fp8(), (200, 421)), (Mxfp4(), (70, 352))], ids=["FP8", "MXFP4"]
)
def test_gradients_pass_through_the_decoded_weights(format, shape):
    packed = encode(format, drawn(format, shape)[0], unweight.backend_for())
    y = np.random.default_rng(0).normal(size=(3, shape[0])).astype(F32)
    gradient = jax.grad(lambda x: (unweight.matmul(x, packed) * y).sum())(np.ones((3, shape[1]), F32))
    weights = np.asarray(unweight.decode(packed)).astype(np.float64)
    assert (np.abs(gradient - y @ weights) <= 2.0**-20 * np.abs(y) @ np.abs(weights)).all()


def test_codes_and_scales_keep_their_width():
    assert api.abstract((2880, 2880), BF16, Backend(), format=Mxfp4()).nbytes == 2880 * 2880 * 17 // 32
    assert api.abstract((576, 7168), BF16, Backend(), format=Fp8()).nbytes < 1.001 * 576 * 7168
