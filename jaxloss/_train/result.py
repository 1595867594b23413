"""What `train` returns and raises."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class LoopState(NamedTuple):
    """The optimizer's state and the position in the data. Pass it as `opt_state` to resume a run exactly.

    With half-precision parameters or a schedule-free optimizer it has a fourth field, `master_params`.

    Attributes:
        optimizer: The optax state.
        epoch: The number of completed epochs.
        batch: The index of the next batch in the current epoch.

    Examples:
        >>> from jaxloss import mse, train
        >>> result = train(mse, [0.0], [2.0], epochs=3, learning_rate=0.25)
        >>> print(result.opt_state.epoch, result.opt_state.batch)
        3 0
    """

    optimizer: Any
    epoch: Any
    batch: Any


class _MasterFields(NamedTuple):
    optimizer: Any
    epoch: Any
    batch: Any
    master_params: list


class MasterLoopState(_MasterFields, LoopState):  # type: ignore[misc]
    """The `LoopState` of a run whose optimizer updates other values than a result's `params`.

    `master_params` has an entry for each trained leaf: the float32 copy of a half-precision parameter, the
    training iterate of a schedule-free optimizer, or None. Other runs keep the pytree of a plain `LoopState`.
    """

    __slots__ = ()


@dataclass(frozen=True)
class TrainResult:
    """The parameters, state and history of one call of `train`.

    Attributes:
        params: The final parameters, or a new module if `train` was passed one.
        opt_state: The optimizer's state and the position in the data.
        losses: The loss at each step, before its update.
        state: The final state of `loss_fn`, or None.
        metrics: The value of each metric at each step.
        validation: The `"step"`, the `"loss"` and each metric, at each evaluation.
        best: The result at the lowest validation loss, or None.

    Examples:
        >>> from jaxloss import mse, train
        >>> result = train(mse, [0.0], [2.0], epochs=2, learning_rate=0.25)
        >>> print(result.params, result.losses)
        [1.5] [4. 1.]
    """

    params: Any
    opt_state: LoopState
    losses: np.ndarray
    state: Any = None
    metrics: dict[str, np.ndarray] = field(default_factory=dict)
    validation: dict[str, np.ndarray] = field(default_factory=dict)
    best: "TrainResult | None" = None

    def __setstate__(self, fields: dict[str, Any]) -> None:
        """A pickle may lack the fields that have defaults."""
        vars(self).update(vars(TrainResult(**fields)))

    def plot(self, ax: "Axes | None" = None, *, metric: str = "loss", **line_options: Any) -> "Axes":
        """Plot the training and validation curves of the loss or a metric. Requires the `plot` extra.

        Args:
            ax: The matplotlib axes to draw on. By default, those of a new figure.
            metric: `"loss"` or the name of a metric.
            **line_options: Passed to `ax.plot` for the training curve.

        Returns:
            The axes.

        Raises:
            ValueError: If the result has no such `metric`.
        """
        import matplotlib.pyplot as plt

        curves = self.metrics | {"loss": self.losses}
        if metric not in curves | self.validation:
            raise ValueError(f"metric must be one of {sorted(curves | self.validation)}, but is {metric!r}.")
        ax = ax or plt.subplots()[1]
        values = curves.get(metric, self.losses[:0])
        if metric in self.validation:
            name = line_options.pop("label", "")
            ax.plot(values, label=name or "training", **line_options)
            ax.plot(
                self.validation["step"], self.validation[metric], ".-", label=f"{name} validation".strip()
            )
            ax.legend()
            values = np.concatenate([values, self.validation[metric]])
        else:
            ax.plot(values, **line_options)
        ax.set(xlabel="step", ylabel=metric)
        positive = values[np.isfinite(values) & (values > 0)]
        if (
            metric == "loss"
            and positive.size
            and not (values < 0).any()
            and positive.max() / 30 > positive.min()
        ):
            ax.set_yscale("log", nonpositive="mask")
        return ax


class DivergenceError(FloatingPointError):
    """A training step made the loss, a parameter or the state NaN or infinite.

    Attributes:
        step: The index of that step.
        result: The `TrainResult` of the steps before it.

    Examples:
        >>> from jaxloss import mse, train
        >>> try:
        ...     train(mse, [0.0], [float("nan")], steps=1, learning_rate=0.1)
        ... except DivergenceError as error:
        ...     print(error.step, error.result.params)
        0 [0.]
    """

    def __init__(self, message: str, step: int, result: TrainResult) -> None:
        super().__init__(message)
        self.step, self.result = step, result

    def __reduce__(self) -> tuple:
        return type(self), (str(self), self.step, self.result)


class TrainingInterrupted(KeyboardInterrupt):
    """The `KeyboardInterrupt` that `train` raises on Ctrl-C.

    Attributes:
        result: The `TrainResult` of the completed steps, from which the run can be resumed.

    Examples:
        >>> from jaxloss import mse, train
        >>> def raise_interrupt(result):
        ...     raise KeyboardInterrupt
        >>> try:
        ...     train(mse, [0.0], [2.0], epochs=9, learning_rate=0.25, callback=raise_interrupt)
        ... except TrainingInterrupted as error:
        ...     print(error.result.losses)
        [4.]
    """

    def __init__(self, result: TrainResult) -> None:
        super().__init__(format_recovery_note(result))
        self.result = result

    def __reduce__(self) -> tuple:
        return type(self), (self.result,)


def format_recovery_note(result: TrainResult) -> str:
    return (
        f"Stopped after {len(result.losses)} steps. The state is in this exception's .result; "
        "in a notebook or a REPL, that is sys.last_value.result."
    )
