"""The regression y = 2x. Most training tests use it, so that they also share compiled programs."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxloss

X = np.arange(1.0, 6.0, dtype=np.float32)
DATA = (X, 2 * X)
BATCHES = [(X[start : start + 2], 2 * X[start : start + 2]) for start in (0, 2, 4)]
KEY = jax.random.key(0)


def compute_loss(w, batch):
    return jaxloss.nn_mse_loss(w * batch[0], batch[1])


def compute_stochastic_loss(w, batch, *, key, state, training):
    """With dropout, a running mean and a metric."""
    x = batch[0] * (2 * jax.random.bernoulli(key, shape=batch[0].shape) if training else 1)
    state = {"mean": 0.9 * state["mean"] + 0.1 * x.mean(), "count": state["count"] + 1}
    return compute_loss(w, (x, batch[1])), {"error": jnp.abs(w - 2)}, state


STOCHASTIC_OPTIONS = {"optimizer": optax.adam(0.1), "key": KEY, "state": {"mean": 0.0, "count": 0}}


def get_resume_args(result):
    return {"params": result.params, "state": result.state, "opt_state": result.opt_state}


def run_reference_loop(optimizer, batches, w=0.0, loss_fn=compute_loss):
    """The final parameters and the per-step losses of a Python loop."""

    @jax.jit
    def run_step(w, state, batch):
        loss, gradient = jax.value_and_grad(loss_fn)(w, batch)
        updates, state = optimizer.update(gradient, state, w)
        return optax.apply_updates(w, updates), state, loss

    w, losses = jnp.float32(w), []
    state = optimizer.init(w)
    for batch in batches:
        w, state, loss = run_step(w, state, batch)
        losses.append(loss)
    return w, np.array(losses)


def assert_trees_equal(actual, expected):
    jax.tree.map(np.testing.assert_array_equal, actual, expected)
