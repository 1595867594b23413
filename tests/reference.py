"""Each loss in NumPy float64, unreduced, computed directly from its formula."""

import numpy as np
from scipy import special


def to_float64(array):
    return np.asarray(array).astype(np.float64)


def to_distribution(targets, shape):
    targets = to_float64(targets)
    return targets if targets.shape == shape else 1.0 * (targets[..., None] == np.arange(shape[-1]))


def mse(p, t):
    return (p - t) ** 2


def mae(p, t):
    return abs(p - t)


def huber(p, t, delta=1.0):
    return special.huber(delta, p - t)


def binary_cross_entropy(p, t, label_smoothing=0.0, pos_weight=1.0):
    t = t * (1 - label_smoothing) + label_smoothing / 2
    return -pos_weight * special.xlogy(t, p) - special.xlog1py(1 - t, -p)


def sigmoid_cross_entropy(x, t, label_smoothing=0.0, pos_weight=1.0):
    t = t * (1 - label_smoothing) + label_smoothing / 2
    return pos_weight * t * np.logaddexp(0, -x) + (1 - t) * np.logaddexp(0, x)


def cross_entropy(p, t, label_smoothing=0.0):
    t = to_distribution(t, p.shape) * (1 - label_smoothing) + label_smoothing / p.shape[-1]
    return -special.xlogy(t, p).sum(-1)


def transform_logits(x, softcap, temperature=1.0):
    return (x if softcap is None else np.where(x == -np.inf, x, softcap * np.tanh(x / softcap))) / temperature


def softmax_cross_entropy(x, t, label_smoothing=0.0, z_loss=0.0, softcap=None, temperature=1.0):
    x, is_unmasked = transform_logits(x, softcap, temperature), x != -np.inf
    t = to_distribution(t, x.shape) * (1 - label_smoothing) + label_smoothing * is_unmasked / is_unmasked.sum(
        -1, keepdims=True
    )
    logsumexp = special.logsumexp(x, -1)
    return (t * np.where(t == 0, 0, logsumexp[..., None] - x)).sum(-1) + z_loss * logsumexp**2


def compute_cross_entropy_gradient(x, t, label_smoothing=0.0, z_loss=0.0, softcap=None, temperature=1.0):
    y, is_unmasked = transform_logits(x, softcap, temperature), x != -np.inf
    t = to_distribution(t, x.shape) * (1 - label_smoothing) + label_smoothing * is_unmasked / is_unmasked.sum(
        -1, keepdims=True
    )
    softmax_coefficient = t.sum(-1, keepdims=True) + 2 * z_loss * special.logsumexp(y, -1, keepdims=True)
    softcap_derivative = 1 if softcap is None else np.cosh(x / softcap) ** -2
    return (softmax_coefficient * special.softmax(y, -1) - t) * softcap_derivative / temperature


def densify_labels(labels, probabilities, class_count):
    return (to_distribution(labels, (*labels.shape, class_count)) * probabilities[..., None]).sum(-2)


def softmax_entropy(x, temperature=1.0):
    return special.entr(special.softmax(x / temperature, -1)).sum(-1)


def kl_divergence(x, z, temperature=1.0):
    return special.rel_entr(special.softmax(z / temperature, -1), special.softmax(x / temperature, -1)).sum(
        -1
    )


def js_divergence(x, z, beta=0.5, temperature=1.0):
    p, q = special.softmax(x / temperature, -1), special.softmax(z / temperature, -1)
    m = beta * q + (1 - beta) * p
    return (beta * special.rel_entr(q, m) + (1 - beta) * special.rel_entr(p, m)).sum(-1)


def hinge(s, t):
    if s.shape == t.shape:
        return np.maximum(0, 1 - s * np.where(t > 0, 1, -1))
    one_hot = to_distribution(t, s.shape)
    return np.maximum(0, 1 + np.where(one_hot, -np.inf, s).max(-1) - (s * one_hot).sum(-1))


def zero_one(p, t):
    return 1.0 * ((p if p.shape == t.shape else p.argmax(-1)) != t)


def linear_cross_entropy(hidden, t, kernel, bias=0.0, **options):
    return softmax_cross_entropy(hidden @ kernel + bias, t, **options)


def log_cosh(p, t):
    return np.log1p(2 * np.sinh((p - t) / 2) ** 2)


def pinball(p, t, quantile=0.5):
    return np.maximum(-quantile * (p - t), (1 - quantile) * (p - t))


def gaussian_nll(means, t, log_variances, full=False):
    return (log_variances + (means - t) ** 2 / np.exp(log_variances) + full * np.log(2 * np.pi)) / 2


def poisson_nll(x, counts, full=False):
    return np.exp(x) - counts * x + full * special.gammaln(counts + 1)


def sigmoid_focal(x, t, gamma=2.0, alpha=None):
    error_probability = t * special.expit(-x) + (1 - t) * special.expit(x)
    return (
        error_probability**gamma
        * sigmoid_cross_entropy(x, t)
        * (1 if alpha is None else alpha * t + (1 - alpha) * (1 - t))
    )


def softmax_focal(x, t, gamma=2.0, temperature=1.0):
    one_hot = to_distribution(t, x.shape)
    error_probability = (special.softmax(x / temperature, -1) * (1 - one_hot)).sum(-1)
    return error_probability**gamma * softmax_cross_entropy(x, t, temperature=temperature)


def _normalize(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def cosine_distance(p, t):
    return 1 - (_normalize(p) * _normalize(t)).sum(-1)


def triplet(anchors, positives, negatives, margin=1.0, p=2):
    positive_distance, negative_distance = (
        np.linalg.norm(anchors - others, p, -1) for others in (positives, negatives)
    )
    return np.maximum(0, margin + positive_distance - negative_distance)


def info_nce(queries, keys, where=True, temperature=0.1, symmetric=False):
    shape = queries.shape[:-1]
    queries, keys = (
        _normalize(embeddings).reshape(-1, embeddings.shape[-1]) for embeddings in (queries, keys)
    )
    pair_count, x = len(queries), queries @ keys.T / temperature
    is_unmasked = np.append(np.broadcast_to(where, shape) != 0, np.ones(len(keys) - pair_count, bool))

    def compute_diagonal_nll(x):
        is_negative = is_unmasked[: x.shape[1]] & ~np.eye(*x.shape, dtype=bool)
        return np.log1p(np.exp(x - np.diag(x)[:, None]).sum(1, where=is_negative))

    return (
        (compute_diagonal_nll(x) + compute_diagonal_nll(x[:, :pair_count].T)) / 2
        if symmetric
        else compute_diagonal_nll(x)
    ).reshape(shape)


def dice(p, t, alpha=0.5, beta=0.5, smooth=1.0):
    """The pixels are on the last axis."""
    tp = np.minimum(p, t).sum(-1)
    fp, fn = p.sum(-1) - tp, t.sum(-1) - tp
    return 1 - (2 * tp + smooth) / (2 * tp + 2 * alpha * fp + 2 * beta * fn + smooth)


def ctc(x, labels, lengths=None, label_lengths=None, blank=0):
    """The standard forward recursion, over labels with a blank before and after each."""
    losses = np.zeros(x.shape[:-2])
    for index in np.ndindex(losses.shape):
        frame_count, label_count = (
            None if counts is None else int(counts[index]) for counts in (lengths, label_lengths)
        )
        transcript = labels[index][:label_count].astype(int)
        states = np.insert(np.full(len(transcript) + 1, blank), np.arange(1, len(transcript) + 1), transcript)
        may_skip = states != np.append([blank, blank], states)[:-2]
        forward = np.where(np.arange(len(states)) == 0, 0, -np.inf)
        for log_probs in special.log_softmax(x[index][:frame_count], -1) if frame_count != 0 else ():
            padded = np.append([-np.inf, -np.inf], forward)
            transitions = forward, padded[1:-1], np.where(may_skip, padded[:-2], -np.inf)
            forward = np.logaddexp.reduce(transitions) + log_probs[states]
        losses[index] = -np.logaddexp.reduce(forward[-2:])
    return losses


def cauchy(p, t, scale=1.0):
    return np.log1p(((p - t) / scale) ** 2)


def poly1(x, t, temperature=1.0):
    nll = softmax_cross_entropy(x, t, temperature=temperature)
    return nll - np.expm1(-nll)


def linear_poly1(hidden, t, kernel, bias=0.0):
    return poly1(hidden @ kernel + bias, t)


def brier(x, t):
    return ((special.softmax(x, -1) - to_distribution(t, x.shape)) ** 2).sum(-1)


def linear_brier(hidden, t, kernel, bias=0.0):
    return brier(hidden @ kernel + bias, t)


def _make_linear_divergence(divergence):
    def compute_linear_divergence(
        h, t, kernel, target_kernel, bias=0.0, target_bias=0.0, softcap=None, target_softcap=None, **options
    ):
        return divergence(
            transform_logits(h @ kernel + bias, softcap),
            transform_logits(t @ target_kernel + target_bias, target_softcap),
            **options,
        )

    return compute_linear_divergence


linear_kl_divergence, linear_js_divergence = map(_make_linear_divergence, (kl_divergence, js_divergence))


def compute_policy_loss(
    hidden, t, advantages, kernel, bias=0.0, softcap=None, temperature=1.0, bonuses=(0.1, 0.1)
):
    x = transform_logits(hidden @ kernel + bias, softcap, temperature)
    ratio = np.exp(0.3 * (1 - softmax_cross_entropy(x, t)))
    return (
        9
        + advantages * ratio
        - bonuses[0] * softmax_entropy(x)
        + 0.1 * bonuses[1] * special.logsumexp(x, -1) ** 2
    )


def estimate_derivative(function, step=1e-6):
    """The central finite difference of `function` at 0."""
    return (function(step) - function(-step)) / (2 * step)


def estimate_second_derivative(function, step=1e-4):
    return (function(step) - 2 * function(0.0) + function(-step)) / step**2


def assert_close(actual, expected, rtol=1e-5, atol=0.0):
    """Compare shapes and values. Unlike in NumPy's default, NaN is not equal to NaN."""
    assert np.shape(actual) == np.shape(expected) or np.ndim(expected) == 0
    np.testing.assert_allclose(
        to_float64(actual), to_float64(expected), rtol=rtol, atol=atol, equal_nan=False
    )
