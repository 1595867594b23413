"""A user-defined loss of each token's log-probability, entropy and logsumexp."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple, Unpack, overload

import jax
import jax.numpy as jnp
from jax import Array

from jaxloss._api.compilation import compile_loss
from jaxloss._api.inputs import Data
from jaxloss._api.linear_loss import LinearLoss
from jaxloss._api.options import FunctionConverter, Hidden, Kernel, Labels, LinearKeywords
from jaxloss._backends.interface import Outputs
from jaxloss._backends.linear_interface import LinearOperands
from jaxloss._jax import jaxprs, traced_function
from jaxloss._jax.independence import find_cross_element_operation
from jaxloss._losses.auxiliary import Aux, evaluate_with_aux
from jaxloss._numerics.dtypes import get_compute_dtype, is_float
from jaxloss._ops.token_loss import create_token_op


class Token(NamedTuple):
    """The softmax statistics of one token, which `linear_token_loss` passes to `token_loss`.

    They are computed from the logits after the bias, the soft cap and the temperature, and are
    differentiable.

    Attributes:
        log_prob: The log-probability of the token's label.
        entropy: The entropy of the softmax.
        logsumexp: The logsumexp of the logits.
    """

    log_prob: Array
    entropy: Array
    logsumexp: Array


def _trace_token_loss(
    token_loss: Callable[..., Array], arguments: dict[str, Any]
) -> traced_function.TracedFunction:
    if not callable(token_loss):
        raise TypeError("token_loss must be a function of (token, *data). It comes first, before hidden.")
    dtype = get_compute_dtype(jax.tree.map(jax.typeof, (arguments["hidden"], arguments["kernel"])))
    data_dtypes = [dtype if is_float(aval) else aval.dtype for aval in map(jax.typeof, arguments["data"])]
    hint = "Pass each array that has one value per token after the labels, and reduce over tokens outside."

    def compute_scalar_loss(*scalars: Array) -> Array:
        loss = token_loss(Token(*scalars[:3]), *scalars[3:])
        if not isinstance(loss, Array | float | int) or jnp.ndim(loss):
            description = f"shape {loss.shape}" if hasattr(loss, "shape") else f"a {type(loss).__name__}"
            raise ValueError(f"token_loss must give one scalar per token, but gives {description}. {hint}")
        return jnp.asarray(loss).astype(dtype)

    def compute_with_gradient(*vectors: Array) -> Any:
        """A custom backward rule may mix tokens too."""
        loss, vjp_function = jax.vjp(lambda token: token_loss(token, *vectors[3:]), Token(*vectors[:3]))
        return vjp_function(loss)

    dtypes = [dtype] * 3 + data_dtypes
    traced = traced_function.trace_function(
        compute_scalar_loss, [jax.ShapeDtypeStruct((), dtype) for dtype in dtypes]
    )
    jaxpr = traced.program.jaxpr
    probes = [lambda *vectors: token_loss(Token(*vectors[:3]), *vectors[3:])]
    if jaxprs.contains_primitive(jaxpr.eqns, "custom_vjp_call"):
        probes.append(compute_with_gradient)
    for probe in probes:
        if operation := find_cross_element_operation(probe, dtypes, jaxpr):
            raise ValueError(f"token_loss receives one token at a time, so it cannot use {operation}. {hint}")
    return traced


type TokenLoss = Annotated[Callable[..., Array], FunctionConverter(_trace_token_loss)]
type PerToken = Annotated[Data, "..."]


@overload
def linear_token_loss(
    token_loss: TokenLoss,
    hidden: Hidden,
    kernel: Kernel,
    labels: Labels,
    *data: PerToken,
    return_aux: Literal[False] = False,
    **keywords: Unpack[LinearKeywords],
) -> Array: ...
@overload
def linear_token_loss(
    token_loss: TokenLoss,
    hidden: Hidden,
    kernel: Kernel,
    labels: Labels,
    *data: PerToken,
    return_aux: Literal[True],
    **keywords: Unpack[LinearKeywords],
) -> tuple[Array, Aux]: ...
@compile_loss
def linear_token_loss(
    token_loss: TokenLoss,
    hidden: Hidden,
    kernel: Kernel,
    labels: Labels,
    *data: PerToken,
    return_aux: bool = False,
    **keywords: Unpack[LinearKeywords],
) -> Array | tuple[Array, Aux]:
    """Fused custom loss: `token_loss(token, *data)`, for the softmax of `hidden @ kernel + bias`.

    The tokens are processed in chunks, so the full logits are never materialized.

    Args:
        token_loss: Elementwise function of a `Token` and one element of each of `data`, which returns that
            token's loss. It may close over traced values.
        hidden: Hidden states of shape [..., H].
        kernel: Weights of shape [H, V]. For tied embeddings, pass `embedding.T`.
        labels: Class indices of shape [...].
        *data: Per-token arguments of `token_loss`. Each is a scalar or has the rank of `labels`; an axis of
            size 1 broadcasts.

    Returns:
        A scalar, or with `reduction="none"` one loss per token. With `return_aux=True`, the tuple `(loss,
        aux)`.

    Examples:
        >>> def reinforce(token, advantage):
        ...     return -advantage * token.log_prob - 0.1 * token.entropy
        >>> print(linear_token_loss(reinforce, [[1.0, 2.0]], [[1.0, 0.0, 1.0], [0.0, 1.0, 1.0]], [0], [0.5]))
        1.12056
    """
    assert isinstance(token_loss, traced_function.TracedFunction)
    row_loss = LinearLoss((LinearOperands(hidden, kernel, keywords["bias"]),), keywords)
    program, constant_count = token_loss.program, len(token_loss.constants)
    row_arguments = [
        constant.reshape(*(1 for _ in row_loss.shape), constant.size) for constant in token_loss.constants
    ]
    row_arguments += [row_loss.check_row_data(array, f"data[{i}]") for i, array in enumerate(data)]
    names = [f"argument {i}" for i in range(len(row_arguments))]

    def compute_losses(statistics: Outputs, row_data: dict[str, Array]) -> Array:
        token = [
            statistics.get(name, jnp.zeros_like(row_data["targets"], row_loss.dtype))
            for name in Token._fields
        ]
        arguments = [row_data[name] for name in names]
        return program.evaluate_rows(*arguments[:constant_count], *token, *arguments[constant_count:])

    used_fields = tuple(
        name
        for name, is_used in zip(Token._fields, program.find_used_arguments()[constant_count:], strict=False)
        if is_used
    )
    row_data = {"targets": row_loss.check_labels(labels), **dict(zip(names, row_arguments, strict=True))}
    return evaluate_with_aux(row_loss, create_token_op(compute_losses, used_fields), row_data, return_aux)
