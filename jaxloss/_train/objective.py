"""Call `loss_fn` with the keywords that it declares, and validate its return value."""

import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxloss._api.inputs import abbreviate_value
from jaxloss._train.arrays import match_dtypes
from jaxloss._train.weighting import Weighted

LOSS = ""
"""The key of the loss in a record. No metric can have this name."""
_KEYWORDS = ("key", "state", "training")
# An annotation may use a name that only a type checker imports. From Python 3.14, `signature` evaluates it.
_SIGNATURE_OPTIONS: dict[str, Any] = {}
if sys.version_info >= (3, 14):
    import annotationlib

    _SIGNATURE_OPTIONS["annotation_format"] = annotationlib.Format.FORWARDREF


class LossOutput(NamedTuple):
    loss: Array
    metrics: dict[str, Array]
    state: Any
    explicit_weights: dict[str, Array]
    """From each `Weighted`. An invalid weight is -1."""


class Objective:
    def __init__(self, loss_fn: Callable[..., Any], key: Array | None, state: Any) -> None:
        self._signature = inspect.signature(loss_fn, **_SIGNATURE_OPTIONS)
        self.loss_fn = loss_fn
        self.keywords: list[str] = []
        for index, (name, parameter) in enumerate(self._signature.parameters.items()):
            if name in _KEYWORDS and parameter.default is parameter.empty:
                if parameter.kind is parameter.KEYWORD_ONLY:
                    self.keywords.append(name)
                elif parameter.kind is parameter.POSITIONAL_OR_KEYWORD and index >= 2:
                    raise TypeError(f"Make {name} keyword-only: loss_fn(params, batch, *, {name}).")
        if "key" in self.keywords and key is None:
            raise ValueError("loss_fn takes a key, so pass one to train, such as key=jax.random.key(0).")
        if "state" in self.keywords and state is None:
            raise ValueError("loss_fn takes a state, so pass the initial state or result.state as state=.")
        if "state" not in self.keywords and state is not None:
            raise TypeError("To receive state, declare it with no default: loss_fn(params, batch, *, state).")

    def __call__(self, params: Any, batch: Any, key: Array | None, state: Any, training: bool) -> LossOutput:
        self._reject_unwrapped_loss(params, batch)
        # Copy the containers of state, so that in-place changes by loss_fn affect only the new state.
        available = {"key": key, "state": jax.tree.map(lambda leaf: leaf, state), "training": training}
        try:
            returned = self.loss_fn(params, batch, **{name: available[name] for name in self.keywords})
        except TypeError:
            self._check_signature()  # Not earlier, since a decorator may supply further arguments.
            raise
        is_tuple = isinstance(returned, tuple) and not isinstance(returned, Weighted)
        parts = list(returned) if is_tuple else [returned]
        loss, metrics, new_state, *_ = parts + [None, {}, available["state"]][len(parts) :]
        if len(parts) > 3 or not _is_scalar(loss) or not isinstance(metrics, Mapping):
            hint = (
                'Return named scalars, not arrays: return loss, {"errors": zero_one(logits, labels)}.'
                if _is_scalar(loss)
                else 'Use reduction="mean" or "sum".'
            )
            raise ValueError(
                "loss_fn must return loss, (loss, metrics) or (loss, metrics, new_state), with one scalar "
                f"as the loss and a dict as metrics, but returned {_format_shapes(returned)} "
                f"(as shapes). {hint}"
            )
        for name, value in metrics.items():
            if not isinstance(name, str) or name == LOSS or not _is_scalar(value):
                raise ValueError(
                    f"metrics must map names to scalars, but {name!r} is {_format_shapes(value)} "
                    "(as shapes). Take its mean. Return a new state third: return loss, {}, new_state."
                )
            if name in ("loss", "step") and value is not loss:
                raise ValueError(f"Rename the metric {name!r}, since result.validation reserves that key.")
        if state is None and new_state is not None:
            raise ValueError("loss_fn returns a new state, so pass the initial state to train as state=.")
        values, weights = {}, {}
        for name, scalar in {LOSS: loss, **metrics}.items():
            if isinstance(scalar, Weighted):
                weight = jnp.asarray(scalar.weight).astype(jnp.float32)
                weights[name] = jnp.where((weight >= 0) & (weight < jnp.inf), weight, -1)
            values[name] = jnp.asarray(scalar.value if isinstance(scalar, Weighted) else scalar)
        return LossOutput(
            values.pop(LOSS), values, match_dtypes(new_state, state, "state") if training else state, weights
        )

    def _check_signature(self) -> None:
        try:
            self._signature.bind(None, None, **dict.fromkeys(self.keywords))
        except TypeError as error:
            names = abbreviate_value(", ".join(self._signature.parameters))
            raise TypeError(
                f"train calls loss_fn(params, batch), but it takes ({names}): {error}. "
                "Unpack the batch inside it, as in x, y = batch, and close over anything else."
            ) from error

    def _reject_unwrapped_loss(self, params: Any, batch: Any) -> None:
        """A jaxloss loss can be `loss_fn` itself only if `params` are the predictions."""
        function = getattr(self.loss_fn, "func", self.loss_fn)
        is_loss = str(getattr(function, "__module__", "")).startswith("jaxloss._losses")
        if is_loss and not (isinstance(params, Array) and isinstance(batch, Array)):
            name = function.__name__
            raise TypeError(
                f"loss_fn gets (params, batch), but jaxloss.{name} takes predictions and targets. "
                f"Apply the model first: lambda params, batch: {name}(model(params, batch[0]), batch[1])."
            )


def _is_scalar(value: Any) -> bool:
    parts = list(value) if isinstance(value, Weighted) else [value]
    return jax.tree_util.all_leaves(parts) and all(
        not isinstance(part, str) and jnp.ndim(part) == 0 for part in parts
    )


def _format_shapes(tree: Any) -> str:
    return abbreviate_value(jax.tree.map(lambda leaf: getattr(leaf, "shape", leaf), tree))
