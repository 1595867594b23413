"""A softmax's entropy, its logsumexp and a label's log-probability, with one gradient for all three."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jaxloss._backends.class_axis import ClassAxis
from jaxloss._backends.interface import Cotangents, Outputs, RowOp, RowState
from jaxloss._backends.tiles import Tile
from jaxloss._numerics.logit_transform import LogitTransform
from jaxloss._numerics.optionals import sum_optional
from jaxloss._numerics.softmax_stats import EXP_UNDERFLOW_BOUND, SoftmaxStats


def compute_reference_entropy(class_axis: ClassAxis, log_probabilities: Array) -> Array:
    finite = jnp.where(log_probabilities < -EXP_UNDERFLOW_BOUND, -EXP_UNDERFLOW_BOUND, log_probabilities)
    return 0 - class_axis.sum(jnp.exp(finite) * finite)


def create_statistics_gradient(stats: SoftmaxStats, cotangents: Cotangents) -> Callable[[Tile], list[Array]]:
    """For cotangents of "entropy", "logsumexp" and a label's "log_prob"."""
    factors = {name: cotangent / stats.sum_exp for name, cotangent in cotangents.items()}

    def compute_gradient(tile: Tile) -> list[Array]:
        exp_factor = factors.get("logsumexp")
        if "entropy" in factors:
            gap = jnp.minimum(-tile.shifted, EXP_UNDERFLOW_BOUND)
            exp_factor = sum_optional(exp_factor, factors["entropy"] * (gap - stats.mean_shift_gap))
        gradient = None if exp_factor is None else tile.exp * exp_factor
        if "log_prob" in factors:
            gradient = sum_optional(
                gradient, factors["log_prob"] * tile.select(stats.sum_exp_others, -tile.exp)
            )
        assert gradient is not None
        return [gradient]

    return compute_gradient


def _compute_reference(class_axis: ClassAxis, logits: Array, **data: Array) -> Outputs:
    values = LogitTransform.from_data(data).apply_differentiably(logits)
    return {"loss": compute_reference_entropy(class_axis, class_axis.log_softmax(values))}


def _create_gradient(state: RowState, cotangents: Cotangents) -> Callable[[Tile], list[Array]]:
    return create_statistics_gradient(state.stats[0], {"entropy": sum(cotangents.values())})


ENTROPY = RowOp(
    "entropy",
    _compute_reference,
    lambda state: dict.fromkeys(("loss", "entropy"), state.stats[0].entropy),
    _create_gradient,
    outputs=("loss", "entropy"),
    uses_targets=False,
    uses_entropy=True,
)
"""As another op's delegate it has its own passes, which XLA drops if the entropy is not used."""
