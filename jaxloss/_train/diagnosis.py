"""Messages that name the cause of a divergence or of an increasing loss."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxloss._api.checks import InvalidValueError
from jaxloss._api.inputs import abbreviate_value
from jaxloss._numerics.dtypes import is_float
from jaxloss._train.learner import Learner
from jaxloss._train.objective import LOSS
from jaxloss._train.rollback import RollbackManager
from jaxloss._train.steps import StepRange
from jaxloss._train.tracing import call_jitted

_WINDOW_COUNT = 5
_LEARNING_RATE_HINT = "The learning rate is probably too high: try a tenth of it"


def diagnose_divergence(learner: Learner, rollback: RollbackManager, step_range: StepRange) -> str:
    """Rerun the failed step, with and without each possible cause."""
    position, before = step_range.start, rollback.snapshot.leaves
    batch = step_range.store.get_batch(position)
    step = rollback.step_cache.get_step(before, batch)
    is_first_step = position == (0, 0)

    def rerun_step(batch: Any) -> tuple[list, np.ndarray]:
        after, record = call_jitted(step, before, batch, position.to_int32())
        return after, np.asarray(record[LOSS])

    carry = learner.unflatten_carry(before)
    # Outside jit a loss can report an invalid value. Any other error there is unrelated to the step.
    with contextlib.suppress(Exception):
        try:
            learner.compute_loss(carry.fast_params, carry, batch, step.derive_key(position))
        except InvalidValueError as error:
            # Diverged parameters can also make a prediction invalid.
            return f"{error}{'' if is_first_step else ' If the inputs are correct, lower the learning rate.'}"

    after, loss = rerun_step(batch)
    has_diverged = rollback.checker.find_diverged_leaves(before, after)
    del after  # Otherwise the next rerun would add a third copy of the state.
    symptom = (
        "The gradient or the update is not finite." if np.isfinite(loss) else f"The loss is {float(loss)}."
    )
    non_finite_inputs = " and ".join(
        f"data{jax.tree_util.keystr(path)} contains {'NaN' if jnp.isnan(leaf).any() else 'inf'}"
        for path, leaf in jax.tree.leaves_with_path(batch)
        if is_float(leaf) and not jnp.isfinite(leaf).all()
    )
    if non_finite_inputs:
        # A masked NaN is not the cause: in that case the step also fails with the NaN replaced.
        finite_batch = jax.tree.map(lambda x: jnp.where(jnp.isfinite(x), x, 1) if is_float(x) else x, batch)
        if rollback.checker.is_valid(before, *rerun_step(finite_batch)):
            return f"{symptom} {abbreviate_value(non_finite_inputs)} in this batch: fill, drop or mask it."
    if np.isfinite(loss) and has_diverged.any() and has_diverged.argmax() >= carry.trained_leaf_count:
        field_names = "params", "state", "opt_state.master_params", "opt_state.optimizer"
        paths = [
            name + jax.tree_util.keystr(path)
            for name, field in zip(field_names, carry, strict=True)
            for path, _ in jax.tree.leaves_with_path(field)
        ]
        return (
            f"{paths[has_diverged.argmax()].replace('.untrained', '', 1)} is no longer finite, though the "
            "loss is. Scale the inputs and targets to about 1, or lower the learning rate."
        )
    if is_first_step and not np.isfinite(loss):
        return f"{symptom} No update has been made yet, so check the data, the initial params and loss_fn."
    return f"{symptom} {_LEARNING_RATE_HINT}, or scale the inputs."


def diagnose_losses(
    losses: np.ndarray,
    batches_per_epoch: int | None,
    has_baseline: bool,
    recompute_first_loss: Callable[[], float] | None,
) -> str | None:
    """The warning for a completed run, if there is one.

    `has_baseline` means that later losses can be compared with the first. `recompute_first_loss` evaluates
    the first batch at the final parameters. It is passed if the data is not shuffled, and so may be sorted.
    """
    if len(losses) >= _WINDOW_COUNT and not np.isfinite(losses[-_WINDOW_COUNT * 2 :]).any():
        return (
            "The loss was not finite in any of the last steps, so the optimizer skipped them all. "
            "Check the data and the learning rate. Without the skipping, train reports the cause."
        )
    finite_losses = losses[np.isfinite(losses)].astype(np.float64)
    if not _is_increasing(finite_losses, batches_per_epoch or len(losses), has_baseline):
        return None
    if recompute_first_loss is not None:
        # Only losses on the same batches are comparable.
        if batches_per_epoch and len(finite_losses) >= 2 * batches_per_epoch:
            full_epochs = finite_losses[len(finite_losses) % batches_per_epoch :]
            epoch_means = full_epochs.reshape(-1, batches_per_epoch).mean(1)
            if epoch_means[-1] <= epoch_means.min():
                return None
        elif recompute_first_loss() <= finite_losses[0]:
            return None
    return (
        f"The loss is increasing: it started at {finite_losses[0]:.4g}, reached {finite_losses.max():.4g} "
        f"and ended at {finite_losses[-1]:.4g}. {_LEARNING_RATE_HINT}."
    )


def _is_increasing(losses: np.ndarray, batches_per_epoch: int, has_baseline: bool) -> bool:
    """Whether the loss has increased by more than minibatch noise explains."""
    if len(losses) < _WINDOW_COUNT:
        return False
    second_half = losses[len(losses) // 2 :]
    for suffix in (losses, second_half):
        if len(suffix) >= _WINDOW_COUNT * min(batches_per_epoch, 10):
            means = np.array([window.mean() for window in np.array_split(suffix, _WINDOW_COUNT)])
            margin = abs(means[0]) * (0.02 if batches_per_epoch == 1 else 0.5)
            if (np.diff(means) > 0).all() and means[-1] > means[0] + margin:
                return True
    # A classifier's loss jumps and stays high, or spikes and leaves dead units with zero gradient.
    initial, median = losses[0], np.median(second_half)
    stays_high = median > initial + abs(initial) * (1 if batches_per_epoch == 1 else 3)
    return has_baseline and bool(stays_high or (losses.max() > 10 * initial > 0 and median > 0.8 * initial))
