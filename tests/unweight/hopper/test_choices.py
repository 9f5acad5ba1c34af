"""Which kernel a matrix gets. Nothing here needs the interpreter or a compiler."""

import itertools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import unweight
from tests.unweight.hopper.weights import LLAMA_8B
from tests.unweight.matrices import realistic
from unweight.hopper import Expand, Hopper, LargeBatch, SmallBatch, bucket, candidates, unsupported

SHAPES = [*LLAMA_8B.values(), (1, 1), (576, 576), (960, 2560), (4096, 11008), (50257, 777)]
BATCHES = [1, 8, 9, 32, 33, 100, 256, 257, 2048, 2049, 10_000]


def test_the_default_is_the_first_candidate_and_all_can_be_chosen():
    for shape, tokens in itertools.product(SHAPES, BATCHES):
        found = candidates(shape, tokens)
        assert found[0] == Hopper().choice(shape, tokens)
        for choice in found:
            assert Hopper().with_choice(shape, tokens, choice).choice(shape, tokens) == choice
            assert choice.padded(tokens) >= tokens


def test_the_default_pipeline_follows_the_batch():
    kinds = [type(Hopper().choice((4096, 4096), tokens)) for tokens in (1, 32, 33, 2048, 2049)]
    assert kinds == [SmallBatch, SmallBatch, LargeBatch, LargeBatch, Expand]


@pytest.mark.parametrize("shape", [*LLAMA_8B.values(), (1024, 4096), (2048, 2048)], ids=str)
def test_narrow_matrices_are_split_to_fill_the_card(shape):
    assert shape[0] // 64 * Hopper().choice(shape, 1).splits >= 128


def test_a_tuned_choice_serves_its_shape_and_bucket_only():
    shape, first, second = (4096, 4096), SmallBatch(4, 2, 1), SmallBatch(1, 2, 1)
    tuned = Hopper().with_choice(shape, 9, first).with_choice(shape, 16, second)
    assert (bucket(9), tuned.choice(shape, 12)) == (16, second)
    assert tuned.choice(shape, 8) == Hopper().choice(shape, 8)
    assert tuned.choice((4096, 2048), 16) == Hopper().choice((4096, 2048), 16)
    assert len({tuned, Hopper().with_choice(shape, 16, second), Hopper()}) == 2


@pytest.mark.parametrize(
    ("choice", "tokens"),
    [
        (SmallBatch(3, 2, 1), 1),
        (SmallBatch(2, 2, 33), 1),
        (SmallBatch(2, 2, 1), 65),
        (SmallBatch(4, 5, 1), 64),
        (LargeBatch(2, 256, 1, 1), 256),
        (LargeBatch(2, 256, 6, 1), 256),
        (LargeBatch(4, 128, 2, 1), 256),
        (Expand(0), 256),
    ],
    ids=str,
)
def test_a_choice_that_cannot_work_is_refused(choice, tokens):
    with pytest.raises(ValueError, match="cannot multiply"):
        Hopper().with_choice((4096, 4096), tokens, choice)


def test_dense_weights_go_to_xla():
    packed = unweight.encode(
        realistic(np.random.default_rng(0), (128, 128)), compress=False, backend=Hopper()
    )
    product = unweight.matmul(jnp.eye(128, dtype=jnp.bfloat16), packed)
    np.testing.assert_array_equal(np.asarray(product).T, np.asarray(unweight.decode(packed)))


@pytest.mark.parametrize(
    ("platform", "capability", "version", "reason"),
    [
        ("gpu", "9.0", (0, 11, 2), None),
        ("gpu", "9.0", (0, 12, 1), None),
        ("gpu", "9.0", (0, 10, 2), None),
        ("gpu", "9.0", (0, 10, 1), "need JAX 0.10.2"),
        ("gpu", "9.0", (0, 13, 0), "need JAX 0.10.2"),
        ("gpu", "8.0", (0, 12, 1), "this is a card"),
        ("gpu", "10.0", (0, 12, 1), "this is a card"),
        ("tpu", None, (0, 12, 1), "this is a card"),
    ],
)
def test_an_unsupported_device_or_jax_is_named(monkeypatch, platform, capability, version, reason):
    monkeypatch.setattr(jax, "__version_info__", version)
    found = unsupported(
        types.SimpleNamespace(platform=platform, compute_capability=capability, device_kind="card")
    )
    assert found is None if reason is None else reason in found
