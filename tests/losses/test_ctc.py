"""`ctc`: against an enumeration of alignments, the standard forward recursion and optax."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st
from reference import assert_close, to_float64
from scipy import special

import jaxloss as jl

pytestmark = pytest.mark.usefixtures("unoptimized")
compute_loss_and_gradient = jax.jit(jax.value_and_grad(jl.ctc), static_argnames=("blank", "reduction"))


def make_batch(frame_count, label_count, class_count, blank=0, sequence_count=3):
    rng = np.random.default_rng(0)
    logits = np.float32(2 * rng.normal(size=(sequence_count, frame_count, class_count)))
    labels = (blank + rng.integers(1, class_count, (sequence_count, label_count))) % class_count
    lengths = {
        "lengths": frame_count - np.arange(sequence_count),
        "label_lengths": label_count - np.arange(sequence_count),
    }
    return logits, labels, lengths


@given(
    labels=st.lists(st.integers(1, 2), min_size=3, max_size=3),
    frame_count=st.integers(0, 5),
    label_count=st.integers(0, 3),
)
def test_ctc_sums_every_alignment(labels, frame_count, label_count):
    logits = make_batch(5, 3, 3)[0][0]
    probabilities = special.softmax(to_float64(logits), -1)
    likelihood = sum(
        probabilities[range(frame_count), path].prod()
        for path in itertools.product(range(3), repeat=frame_count)
        if [symbol for symbol, _ in itertools.groupby(path) if symbol] == labels[:label_count]
    )
    loss, gradient = compute_loss_and_gradient(
        logits, np.array(labels), lengths=frame_count, label_lengths=label_count
    )
    assert_close(loss, -np.log(likelihood) if likelihood else np.inf)
    assert np.isfinite(gradient).all()
    assert likelihood or not gradient.any()


@pytest.mark.parametrize(
    ("frame_count", "label_count", "class_count", "blank"),
    [(30, 9, 4, 3), (600, 120, 29, 0), (40, 11, 700, 5)],
)
@pytest.mark.extended
def test_ctc_matches_optax_in_float64(frame_count, label_count, class_count, blank, x64):
    logits, labels, lengths = make_batch(frame_count, label_count, class_count, blank)
    paddings = [
        1.0 * (np.arange(size) >= length[:, None])
        for size, length in zip((frame_count, label_count), lengths.values(), strict=True)
    ]
    expected = jax.value_and_grad(
        lambda x: optax.ctc_loss(x, paddings[0], labels, paddings[1], blank_id=blank).sum()
    )(to_float64(logits))
    logits[paddings[0] > 0], labels[paddings[1] > 0] = np.nan, -100
    loss, gradient = compute_loss_and_gradient(logits, labels, **lengths, blank=blank, reduction="sum")
    assert_close(loss, expected[0], rtol=1e-6)
    assert_close(gradient, expected[1], atol=2e-5)


def test_no_alignment_and_a_tiny_loss():
    assert jl.ctc(np.zeros((1, 2, 2)), [[1, 1]]) == np.inf
    loss, gradient = compute_loss_and_gradient(np.float32([[0, 18]] * 3), np.array([1]))
    assert_close(loss, 1.523e-8)
    assert_close(gradient[1], [1.523e-8, -1.523e-8])


def test_saturated_blank_logits():
    logits, labels, _ = make_batch(90, 30, 5)
    logits[..., 0] += 60
    assert_close(jl.ctc(logits, labels, reduction="none"), reference.ctc(to_float64(logits), labels))


@pytest.mark.parametrize("class_count", [3, 700])
def test_infinite_logits(class_count):
    logits = np.full((3, class_count), -np.inf, np.float32)
    logits[:, :3] = [[0, 0, -np.inf], [0, np.inf, 0], [-np.inf, 0, 0]]
    loss, gradient = compute_loss_and_gradient(logits, np.array([1]))
    assert_close(loss, np.log(2))
    assert_close(
        gradient, np.pad([[0, 0, 0], [0, 0, 0], [0, -0.5, 0.5]], [(0, 0), (0, class_count - 3)]), atol=1e-7
    )
    assert compute_loss_and_gradient(logits, np.array([2]))[0] == np.inf
    logits[0, -1] = np.nan
    assert np.isnan(compute_loss_and_gradient(logits, np.array([1]))[0])


def test_no_labels_and_the_last_class_as_blank():
    logits = make_batch(4, 3, 3)[0]
    expected = -special.log_softmax(to_float64(logits), -1)[..., -1].sum(-1)
    assert_close(jl.ctc(logits, np.zeros((3, 0), int), blank=-1, reduction="none"), expected)
    assert jl.ctc(logits[:, :0], np.zeros((3, 0), int)) == 0


@pytest.mark.parametrize(
    ("labels", "keywords", "message"),
    [
        ([[1, 0]], {}, "blank.*label_lengths"),
        ([[1, -100]], {}, "label_lengths"),
        ([[1, 2]], {"lengths": [5]}, "lengths must be whole numbers from 0 to 4, but one is 5"),
        ([[1, 2]], {"label_lengths": [0.5]}, "label_lengths must be whole numbers from 0 to 2"),
    ],
)
def test_invalid_values(labels, keywords, message):
    with pytest.raises(jl.InvalidValueError, match=message):
        jl.ctc(np.zeros((1, 4, 3)), labels, **keywords)
    loss, gradient = compute_loss_and_gradient(jnp.zeros((1, 4, 3)), labels, **keywords)
    assert np.isnan(loss)
    assert np.isnan(gradient).any()


def test_invalid_shapes():
    logits, labels, lengths = make_batch(5, 3, 4)
    with pytest.raises(ValueError, match="swapaxes"):
        jl.ctc(logits.swapaxes(0, 1), labels)
    with pytest.raises(ValueError, match="blank is 4"):
        jl.ctc(logits, labels, blank=4)
    with pytest.raises(ValueError, match="lengths has shape"):
        jl.ctc(logits, labels, lengths=lengths["lengths"][:2])
