"""Helpers for tests of edge cases, whose expected values come from closed forms or 60-digit arithmetic."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
from reference import assert_close, to_float64

LOGITS = np.float32([0.5, -1, 2])
INF, NAN = np.inf, np.nan


def assert_value_and_gradient(loss, first, second, value, gradient=None, **keywords):
    first = jnp.asarray(first, getattr(first, "dtype", jnp.float32))
    assert_close(loss(first, second, **keywords), value)
    if gradient is not None:
        for derivative in (jax.grad, jax.jacfwd):
            assert_close(derivative(lambda x: loss(x, second, **keywords))(first), gradient)


def compute_losses_and_gradient(loss, first, *rest, **keywords):
    """The unreduced losses, and each one's gradient."""

    def compute_sum(first):
        losses = loss(first, *rest, reduction="none", **keywords)
        return losses.sum(), losses

    gradient, losses = jax.jit(jax.grad(compute_sum, has_aux=True))(jnp.asarray(first, float))
    return losses, gradient


def evaluate_exactly(formula, *arrays):
    with mpmath.workdps(60):
        return np.vectorize(lambda *values: float(formula(*map(mpmath.mpf, values))))(
            *map(to_float64, arrays)
        )
