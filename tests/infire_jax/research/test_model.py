"""Models as Flax modules. The arithmetic is compared in float32, as in models/test_mixtures.py."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from infire_jax import ConfigError, InvalidRequest, load_model
from infire_jax.layers.attention import uncached
from tests.mixtures import write_mixture
from tests.reference import BOUND, logprobs, random_prompts, transformers_model

(IDS,) = random_prompts(128)


@pytest.fixture(scope="module")
def model(tiny_model):
    return load_model(tiny_model)


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4 * np.abs(expected).max())


@pytest.mark.transformers
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama4_text", {"num_hidden_layers": 1}),
        ("deepseek_v3", {"num_hidden_layers": 1, "first_k_dense_replace": 0}),
    ],
)
def test_logits_hidden_states_and_gradients_are_those_of_transformers(
    tmp_path, monkeypatch, family, settings
):
    import torch

    monkeypatch.setattr(uncached, "QUERIES_AT_ONCE", 20)
    ids, folder = np.array(IDS[:40]), write_mixture(tmp_path, family, "float32", published=False, **settings)
    theirs = transformers_model(str(folder), "float32")
    embeddings = theirs.get_input_embeddings()(torch.tensor(ids[None])).detach().requires_grad_()
    expected = theirs(inputs_embeds=embeddings, labels=torch.tensor(ids[None]), output_hidden_states=True)
    expected.loss.backward()

    def loss(embeddings, model):
        found = model(embeddings)
        return optax.softmax_cross_entropy_with_integer_labels(found.logits[:-1], ids[1:]).mean(), found

    ours = load_model(folder)
    gradient, found = jax.jit(jax.grad(loss, has_aux=True))(ours.embed(ids), ours)
    assert_close(gradient, embeddings.grad[0].numpy())
    for each, wanted in zip(jax.tree.leaves(found), (expected.logits, *expected.hidden_states), strict=True):
        assert_close(each, wanted[0].detach().numpy())


@pytest.mark.transformers
def test_compressed_weights_are_within_the_accuracy_bound(model, tiny_model):
    ours = np.asarray(jax.nn.log_softmax(model([IDS]).logits))[0, np.arange(127), IDS[1:]]
    exact, theirs = (logprobs(str(tiny_model), tuple(IDS), dtype) for dtype in ("float32", "bfloat16"))
    assert np.abs(ours - exact).mean() <= BOUND * np.abs(theirs - exact).mean()


def test_padding_and_other_sequences_change_nothing(model):
    def logits(ids, mask):
        return np.asarray(model([ids], [mask]).logits[0])

    alone = logits(IDS, [1] * 128)[:50]
    padded = logits([-100] * 70 + IDS[:50] + [-100] * 8, [0] * 70 + [1] * 50 + [0] * 8)
    packed = logits(IDS[:60] + [0] * 18 + IDS[:50], [1] * 60 + [0] * 18 + [2] * 50)
    assert np.isfinite(padded).all()
    for found in (padded[70:120], packed[78:]):
        assert np.median(np.abs(found - alone).max(-1)) < 1e-4  # another order of sums may flip a rounding
        np.testing.assert_allclose(found, alone, atol=0.05)


def test_vmap_and_nnx_grad_take_it_as_any_module(model):
    ids = np.reshape(IDS, (2, 64))
    mapped = jax.jit(jax.vmap(lambda model, ids: model(ids).logits, (None, 0)))(model, ids)
    np.testing.assert_allclose(mapped[0], np.asarray(model([IDS]).logits)[0, :64], atol=0.05)
    gradients = nnx.eval_shape(nnx.grad(lambda model: model(ids).logits.sum()), model)
    assert [leaf.shape for leaf in jax.tree.leaves(gradients)] == [(128,)] * 5  # the norms, and no matrix


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1, 320],), "token id 320 is not in the vocabulary"),
        (([[1, 2], [3]],), "differ in length; pad them"),
        (("Hello",), "turns text into ids"),
        (([],), "not empty"),
        (([1.0, 2.0],), "must be integers"),
        (([1, 2], [1]), r"mask has the shape \(1,\)"),
        (([1] * 513,), "only 512 positions"),
    ],
)
def test_bad_ids_are_named(model, arguments, message):
    with pytest.raises(InvalidRequest, match=message):
        model(*arguments)


def test_under_jit_an_unknown_id_gives_nan(model):
    rows = jax.jit(lambda model, ids: model.embed(ids))(model, jnp.array([[*IDS[:126], 320, -1]]))
    assert np.isnan(rows).any(-1).nonzero()[1].tolist() == [126, 127]


def test_options_of_the_engine_alone_are_refused(tiny_model):
    with pytest.raises(ConfigError, match="no option max_num_seqs"):
        load_model(tiny_model, max_num_seqs=1)
