"""A caller's function of each token's softmax statistics, as a row op."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxloss._backends.class_axis import INVALID_LABEL, ClassAxis
from jaxloss._backends.interface import Cotangents, Outputs, RowOp, RowState
from jaxloss._backends.tiles import Tile
from jaxloss._numerics.limits import set_nan_unless
from jaxloss._numerics.logit_transform import LogitTransform
from jaxloss._numerics.optionals import sum_optional
from jaxloss._ops.entropy import ENTROPY, compute_reference_entropy, create_statistics_gradient


def create_token_op(
    token_loss: Callable[[Outputs, dict[str, Array]], Array], used_names: tuple[str, ...]
) -> RowOp:
    """`token_loss(statistics, data)` gets only the statistics in `used_names`, so the others cost nothing."""
    used_names = used_names or ("logsumexp",)  # so that a constant has a gradient, of 0
    uses_entropy = "entropy" in used_names

    def compute_loss(statistics: Outputs, data: dict[str, Array]) -> Array:
        loss = token_loss({name: statistics[name] for name in used_names}, data)
        return set_nan_unless(data["targets"] != INVALID_LABEL, loss)

    def compute_reference(class_axis: ClassAxis, logits: Array, **data: Array) -> Outputs:
        values = LogitTransform.from_data(data).apply_differentiably(logits)
        log_probabilities = class_axis.log_softmax(values)
        statistics = {
            "log_prob": class_axis.select(log_probabilities, data["targets"]),
            "entropy": compute_reference_entropy(class_axis, log_probabilities),
            "logsumexp": class_axis.logsumexp(values),
        }
        return statistics | {"loss": compute_loss(statistics, data), "predictions": class_axis.argmax(logits)}

    def compute_outputs(state: RowState) -> Outputs:
        statistics = _get_statistics(state)
        return statistics | {"loss": compute_loss(statistics, state.data)}

    def create_gradient(state: RowState, cotangents: Cotangents) -> Callable[[Tile], list[Array]]:
        totals = {name: cotangent for name, cotangent in cotangents.items() if name != "loss"}
        if "loss" in cotangents:
            inputs = {name: value for name, value in _get_statistics(state).items() if name in used_names}
            loss, pull_back = jax.vjp(lambda statistics: compute_loss(statistics, state.data), inputs)
            (derivatives,) = pull_back(jnp.ones_like(loss) * cotangents["loss"])
            totals |= {name: sum_optional(value, totals.get(name)) for name, value in derivatives.items()}
        return create_statistics_gradient(state.stats[0], totals)

    return RowOp(
        "token_loss",
        compute_reference,
        compute_outputs,
        create_gradient,
        outputs=("loss", "log_prob", "logsumexp", *["entropy"] * uses_entropy),
        delegate=ENTROPY,
        uses_entropy=uses_entropy,
        has_gradient_proportional_to_exp=not uses_entropy,
        runs_user_code=True,
    )


def _get_statistics(state: RowState) -> Outputs:
    (stats,) = state.stats
    return {"log_prob": 0 - stats.nll, "logsumexp": stats.shift + stats.log_sum_exp, "entropy": stats.entropy}
