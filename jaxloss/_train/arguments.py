"""Check the arguments of `train`."""

import numbers
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from jaxloss._api.inputs import abbreviate_value
from jaxloss._train import optimizers
from jaxloss._train.result import LoopState, TrainResult
from jaxloss._train.steps import UNLIMITED, Position


class Schedule(NamedTuple):
    """When to evaluate, and when to stop."""

    epochs: int
    steps: int
    validate_every: int | None
    patience: int
    callback: Callable[[TrainResult], Any] | None


def parse_integer(value: Any, name: str, minimum: int, default: Any = None) -> Any:
    if value is None:
        return default
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or value < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, but is {value!r}.")
    return int(value)


def parse_schedule(
    data: Any, validation: Any, epochs: Any, steps: Any, validate_every: Any, patience: Any, callback: Any
) -> Schedule:
    is_iterator = isinstance(data, Iterator)
    schedule = Schedule(
        parse_integer(epochs, "epochs", 0, 1 if is_iterator else UNLIMITED),
        parse_integer(steps, "steps", 0, UNLIMITED),
        parse_integer(validate_every, "validate_every", 1),
        parse_integer(patience, "patience", 1, UNLIMITED),
        callback,
    )
    hint = "Pass a list of tuples, a DataLoader, or any object whose __iter__ restarts from the first batch"
    if is_iterator and schedule.epochs > 1:
        raise ValueError(f"data is an iterator, which can be read for only one epoch. {hint}; or pass steps.")
    if isinstance(validation, Iterator):
        raise ValueError(f"validation is an iterator, which can be read only once. {hint}.")
    if schedule.epochs == schedule.steps == schedule.patience == UNLIMITED:
        raise ValueError("The training length is not set: pass epochs, steps or patience.")
    if patience is not None and validation is None:
        raise ValueError("patience counts evaluations of the validation loss, so pass validation too.")
    if validate_every is not None and validation is None and callback is None:
        raise ValueError("validate_every has no effect without validation or callback. Pass one of them too.")
    if callback is not None and not callable(callback):
        raise TypeError(
            f"callback must be a function that takes a TrainResult, but is {abbreviate_value(callback)}."
        )
    return schedule


def parse_optimizer(
    learning_rate: float | None, optimizer: optax.GradientTransformation | None
) -> tuple[optax.GradientTransformation, float | None]:
    """The optimizer, and the learning rate if it is SGD."""
    if (learning_rate is None) == (optimizer is None):
        raise ValueError(
            "Pass either learning_rate, for SGD, or optimizer, such as optax.adam(1e-3), but not both."
        )
    if learning_rate is None:
        if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
            raise TypeError(
                f"optimizer must be an optax optimizer such as optax.adam(1e-3), "
                f"but is {abbreviate_value(optimizer)}."
            )
        return optimizer, None
    if callable(learning_rate) or not 0 <= learning_rate < np.inf:
        raise ValueError(
            f"learning_rate must be finite and non-negative, but is {learning_rate!r}. "
            "For a schedule, pass optimizer=optax.sgd(schedule)."
        )
    return optimizers.SGD, float(learning_rate)


def parse_key(key: Any) -> jax.Array | None:
    if isinstance(key, numbers.Integral):
        raise TypeError(f"key must be a JAX random key: pass jax.random.key({key}).")
    return None if key is None else jax.numpy.asarray(key)


def unpack_opt_state(opt_state: Any) -> tuple[Any, list | None, Position]:
    """The optimizer's state and the master parameters, if there are any, and the position in the data."""
    if isinstance(opt_state, LoopState):
        position = Position(int(opt_state.epoch), int(opt_state.batch))
        return opt_state.optimizer, getattr(opt_state, "master_params", None), position
    return opt_state, None, Position(0, 0)
