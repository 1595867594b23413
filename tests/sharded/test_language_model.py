"""A small language model on real text, on a mesh that divides neither its sequence nor its vocabulary."""

import re
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from reference import assert_close

import jaxloss

VOCABULARY_SIZE, SEQUENCE_LENGTH, FEATURE_COUNT = 1001, 32, 24


def make_sequences():
    """The words of Python's language reference. All but the most frequent share the last class."""
    words = re.findall(r"\w+|[^\w\s]", " ".join(topics.values()).lower())[: 1280 * SEQUENCE_LENGTH]
    _, indices, counts = np.unique(words, return_inverse=True, return_counts=True)
    ranks = np.argsort(np.argsort(-counts, kind="stable"))
    return np.minimum(ranks[indices], VOCABULARY_SIZE - 1).reshape(-1, SEQUENCE_LENGTH)


def compute_loss_curve(apply_sharding):
    def loss_fn(params, tokens):
        tokens, embedding = (
            apply_sharding(tokens, P(None, "sequence")),
            apply_sharding(params["embedding"], P("vocabulary")),
        )
        embedded = embedding[tokens]
        context = jnp.cumsum(embedded, 1) / jnp.arange(1, SEQUENCE_LENGTH + 1)[:, None]
        hidden = apply_sharding(
            jnp.tanh(jnp.concatenate([embedded, context], -1) @ params["body"]), P(None, "sequence")
        )
        targets = tokens[:, 1:]
        return jaxloss.linear_cross_entropy(
            hidden[:, :-1], embedding.T, targets, where=targets != VOCABULARY_SIZE - 1
        )

    rng = np.random.default_rng(0)
    params = {
        "embedding": rng.normal(size=(VOCABULARY_SIZE, FEATURE_COUNT)) / 5,
        "body": rng.normal(size=(2 * FEATURE_COUNT, FEATURE_COUNT)) / 5,
    }
    keywords = {"epochs": 1, "batch_size": 16, "key": jax.random.key(0), "progress": False}
    return jaxloss.train(loss_fn, params, make_sequences(), optimizer=optax.adam(0.03), **keywords).losses


def test_the_loss_curve_matches_one_device():
    expected = compute_loss_curve(lambda array, _: array)
    with jax.set_mesh(jax.make_mesh((2, 2), ("sequence", "vocabulary"), axis_types=(AxisType.Auto,) * 2)):
        actual = compute_loss_curve(jax.lax.with_sharding_constraint)
    assert expected[-10:].mean() < expected[0] - 2
    assert_close(actual, expected, rtol=1e-4)
