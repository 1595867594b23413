"""`train`: validate the arguments, build the components and run the driver."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import optax
from jax import Array

from jaxloss._train import arguments, arrays, master_params, models, optimizers, schedule_free, sources
from jaxloss._train.driver import Driver
from jaxloss._train.finite_check import FiniteChecker
from jaxloss._train.learner import Carry, Learner
from jaxloss._train.objective import Objective
from jaxloss._train.result import TrainResult
from jaxloss._train.rollback import RollbackManager
from jaxloss._train.steps import UNLIMITED, StepCache
from jaxloss._train.validation import Validator


def train(
    loss_fn: Callable[..., Any],
    params: Any,
    data: Any,
    *,
    epochs: int | None = None,
    steps: int | None = None,
    learning_rate: float | None = None,
    optimizer: optax.GradientTransformation | None = None,
    batch_size: int | None = None,
    drop_last: bool = False,
    key: Array | None = None,
    state: Any = None,
    opt_state: Any = None,
    validation: Any = None,
    validate_every: int | None = None,
    patience: int | None = None,
    callback: Callable[[TrainResult], Any] | None = None,
    progress: bool = True,
) -> TrainResult:
    """Minimize `loss_fn(params, batch)` over `data` by gradient descent.

    The run stops at the first of `epochs`, `steps`, `patience` and `callback`. To resume, pass a result's
    `params`, `state` and `opt_state`. An exception during the run has the last valid result as `.result`.

    Args:
        loss_fn: Returns `loss`, `(loss, metrics)` or `(loss, metrics, new_state)`. It also receives each of
            `key`, `state` and `training` that it declares as keyword-only with no default.
        params: A pytree of arrays, or a Flax NNX or Equinox module.
        data: A pytree of arrays that share a leading axis, a DataFrame, or an iterable of batches.
        epochs: The maximum number of passes over `data`. For an iterator, 1 by default.
        steps: The maximum number of updates.
        learning_rate: The step size of plain SGD. Pass either this or `optimizer`.
        optimizer: An optax optimizer.
        batch_size: The number of examples per step, if `data` is arrays. By default, all of them.
        drop_last: Whether to skip a partial last batch.
        key: A random key that shuffles arrays each epoch and seeds the keys of `loss_fn`.
        state: The initial value of a pytree that `loss_fn` updates, such as BatchNorm statistics.
        opt_state: A result's `opt_state`, or an optax state.
        validation: Data to evaluate after each epoch; not an iterator. A batch's scalar is weighted by its
            `Weighted.weight`, or the total weight of the jaxloss mean it derives from, or the batch size.
        validate_every: Run `validation` and `callback` at this interval in steps, not after each epoch.
        patience: Stop after this many evaluations without a new lowest validation loss.
        callback: Called with the current `TrainResult` after each epoch. A true return value stops the run.
        progress: Whether to show a progress bar.

    Returns:
        A `TrainResult` with the final parameters, the state to resume from, and the history.

    Raises:
        DivergenceError: If a step makes the loss, a parameter or the state NaN or infinite.
        TrainingInterrupted: On Ctrl-C.
        TypeError: If an argument has an unsupported type, or `loss_fn` an unsupported signature.
        ValueError: If an argument or the return value of `loss_fn` is invalid, or arguments conflict.

    Examples:
        >>> from jaxloss import mse
        >>> data = [1, 2, 3, 4, 5], [2, 4, 6, 8, 10]
        >>> result = train(lambda w, xy: mse(w * xy[0], xy[1]), 1.5, data, epochs=100, learning_rate=0.01)
        >>> print(result.params, result.losses[0])
        2.0 2.75
    """
    schedule = arguments.parse_schedule(data, validation, epochs, steps, validate_every, patience, callback)
    batch_size = arguments.parse_integer(batch_size, "batch_size", 1)
    optimizer, learning_rate = arguments.parse_optimizer(learning_rate, optimizer)
    key = arguments.parse_key(key)
    objective = Objective(loss_fn, key, state)
    is_stream, is_resumed = sources.is_stream(data), opt_state is not None
    if is_stream and (drop_last or (batch_size and (validation is None or sources.is_stream(validation)))):
        raise ValueError(
            "data is an iterable, whose batches are used unchanged. Set batch_size and drop_last in the "
            "data loader. If data is one pytree of arrays, make it a tuple or a dict."
        )

    adapter, params = models.split_params(params)
    mesh = arrays.find_mesh((params, state, None if is_stream else data))
    params = arrays.replicate_on_mesh(params, mesh)
    opt_state, saved_master, start = arguments.unpack_opt_state(opt_state)
    copies = master_params.create_copies(params.trained, saved_master)
    master = master_params.merge_copies(params.trained, copies)
    opt_state = optimizers.initialize_state(optimizer, master, opt_state)
    state, copies, opt_state = (
        arrays.replicate_on_mesh(arrays.map_arrays(arrays.convert_to_device_array, tree, name), mesh)
        for tree, name in ((state, "state"), (copies, "opt_state"), (opt_state, "opt_state"))
    )
    if saved_master and schedule_free.is_used(opt_state):
        params = params._replace(
            trained=schedule_free.restore_training_params(params.trained, saved_master, opt_state)
        )

    model_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(params.trained))
    source = sources.create_source(data, "data", batch_size, mesh, model_bytes, drop_last, key)
    if start.batch >= (source.batches_per_epoch or UNLIMITED):
        raise ValueError(
            f"opt_state.batch is {start.batch}, but an epoch has only {source.batches_per_epoch} batches. "
            "Resume with the same data and batch_size."
        )
    leaves, structure = jax.tree.flatten(Carry(params, state, copies, opt_state))
    learner = Learner(objective, adapter, optimizer, structure)
    step_key = key if "key" in objective.keywords else None
    step_cache = StepCache(learner.trace_training, learning_rate, step_key)
    rollback = RollbackManager(leaves, start, step_cache, FiniteChecker(learner, learning_rate))
    # Drop these references, so that the arrays are freed when the snapshot advances.
    del params, state, opt_state, leaves, copies, master, saved_master
    validator = None
    if validation is not None:
        validation_source = sources.create_source(validation, "validation", batch_size, mesh, model_bytes)
        validator = Validator(validation_source, StepCache(learner.trace_validation, None, step_key))

    driver = Driver(learner, rollback, source, validator, schedule)
    result = driver.run_training(progress)
    message = driver.diagnose_result(result, is_resumed, is_shuffled=key is not None and not is_stream)
    if epochs is None and len(result.losses) < (steps or 0) and not driver.stopped_early:
        message = f"data ended after {len(result.losses)} of the {steps} steps. {message or ''}".strip()
    if message:
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return result
