"""The weight that each scalar from `loss_fn` has in an average over batches."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Jaxpr, JaxprEqn

from jaxloss._jax import compat, jaxprs
from jaxloss._jax.mean_marker import MEAN_MARKER

UNKNOWN_WEIGHT = np.float32(np.nan)
"""The weight of a scalar that is computed from no jaxloss mean. The batch size replaces it."""


class Weighted(NamedTuple):
    """A loss or metric of one batch, with its weight in the average over validation batches.

    `train` reports `sum(weight * value) / sum(weight)`. Return a `Weighted` from `loss_fn` for a mean that
    jaxloss did not compute, such as a masked accuracy.

    Attributes:
        value: A scalar: the mean over the batch.
        weight: A finite, non-negative scalar, such as the number of unmasked elements.

    Examples:
        >>> from jaxloss import train
        >>> def loss_fn(w, batch):
        ...     errors, mask = batch
        ...     return Weighted((w * errors).mean(where=mask), mask.sum())
        >>> data = [[1.0, 9.0], [4.0, 4.0]], [[True, False], [True, True]]
        >>> result = train(loss_fn, 1.0, data, steps=1, learning_rate=0, batch_size=1, validation=data)
        >>> print(result.validation["loss"])
        [3.]
    """

    value: Any
    weight: Any


class _Tagged(NamedTuple):
    """A value, and the total weight of the first mean that it is computed from."""

    value: Any
    weight: Array | None = None
    order: int = 0
    """The index of that mean in program order."""


def evaluate_with_weights(function: Callable[[], Any]) -> tuple[Any, Any]:
    """The pytree `function()`, and a pytree with the weight of each leaf."""
    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)()
    outputs, structure = _WeightInterpreter().evaluate(jaxpr, []), jax.tree.structure(shapes)
    values = [output.value for output in outputs]
    return jax.tree.unflatten(structure, values), jax.tree.unflatten(structure, map(_get_weight, outputs))


def _get_weight(tagged: _Tagged) -> Array:
    return jnp.asarray(UNKNOWN_WEIGHT) if tagged.weight is None else tagged.weight.astype(jnp.float32)


class _WeightInterpreter:
    def __init__(self) -> None:
        self._counter = itertools.count()

    def evaluate(self, jaxpr: Jaxpr, args: Sequence[_Tagged]) -> list[_Tagged]:
        return jaxprs.evaluate_jaxpr(jaxpr, args, self._evaluate_equation, _Tagged)

    def _evaluate_equation(self, equation: JaxprEqn, operands: list[_Tagged]) -> list[_Tagged]:
        name, values = equation.primitive.name, [operand.value for operand in operands]
        if equation.primitive is MEAN_MARKER:
            return [_Tagged(values[0], jnp.asarray(values[1]), next(self._counter))]
        weighted = [operand for operand in operands if operand.weight is not None]
        first = min(weighted, key=lambda operand: operand.order, default=_Tagged(None))
        has_mean = jaxprs.contains_primitive([equation], MEAN_MARKER.name)
        if name in jaxprs.CALL_PRIMITIVES and (has_mean or weighted):
            with equation.ctx.manager:
                return self.evaluate(jaxprs.get_subjaxprs(equation)[0], operands)
        if name in jaxprs.CONTROL_FLOW_PRIMITIVES and has_mean:
            results = self._evaluate_control_flow(equation, values)
            return [
                first._replace(value=result.value) if result.weight is None else result for result in results
            ]
        return [first._replace(value=value) for value in jaxprs.bind_equation(equation, values)]

    def _evaluate_control_flow(self, equation: JaxprEqn, values: list[Array]) -> list[_Tagged]:
        """The weights of a mean are summed over iterations and devices."""
        orders: dict[int, int] = {}

        def evaluate_body(jaxpr: Jaxpr, args: Sequence[Array]) -> tuple[list[Array], Any]:
            outputs = self.evaluate(jaxpr, list(map(_Tagged, args)))
            orders.update({i: output.order for i, output in enumerate(outputs) if output.weight is not None})
            manual_axes = frozenset(jax.sharding.get_abstract_mesh().manual_axes)
            return [output.value for output in outputs], compat.cast_to_varying(
                [*map(_get_weight, outputs)], manual_axes
            )

        results, weights = jaxprs.retrace_equation(equation, values, evaluate_body)
        return [
            _Tagged(result, weights[index], orders[index]) if weights and index in orders else _Tagged(result)
            for index, result in enumerate(results)
        ]
