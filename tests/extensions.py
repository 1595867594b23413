"""Losses that jaxloss does not ship, built on its wrappers: those of the manual, and the Brier score."""

import re
from pathlib import Path
from typing import Unpack

import jax.numpy as jnp

from jaxloss._api.compilation import compile_loss
from jaxloss._api.inputs import Data
from jaxloss._api.linear_loss import LinearLoss
from jaxloss._api.logits_loss import LogitsLoss
from jaxloss._api.options import Axis, ChunkKeywords, Kernel, Keywords
from jaxloss._backends.interface import RowOp
from jaxloss._backends.linear_interface import LinearOperands

_page = (Path(__file__).parents[1] / "docs" / "architecture.md").read_text()
_code = "".join(re.findall(r"^```python\n(.*?)^```", _page, re.M | re.S))
_manual = {}
# The page's assertions have their own test, and would start JAX while pytest collects.
exec(re.sub(r"^assert .*", "", _code, flags=re.M), _manual)
cauchy, poly1, linear_poly1 = (_manual[name] for name in ("cauchy", "poly1", "linear_poly1"))


def _compute_reference(class_axis, logits, *, targets):
    errors = jnp.exp(class_axis.log_softmax(logits)) - class_axis.one_hot(logits, targets)
    return {"loss": class_axis.sum(errors**2)}


def _compute_errors(state, tile):
    (stats,) = state.stats
    return tile.select(-stats.sum_exp_others, tile.exp) / stats.sum_exp, tile.exp / stats.sum_exp


def _compute_terms(state, tile):
    errors, probabilities = _compute_errors(state, tile)
    return {"loss": errors**2, "mean_error": errors * probabilities}


def _create_gradient(state, cotangents):
    def compute_gradient(tile):
        errors, probabilities = _compute_errors(state, tile)
        return [2 * cotangents["loss"] * probabilities * (errors - state.sums["mean_error"])]

    return compute_gradient


BRIER = RowOp("brier", _compute_reference, lambda state: state.sums, _create_gradient, (_compute_terms,))


@compile_loss
def brier(logits: Data, labels: Data, *, axis: Axis = -1, **keywords: Unpack[Keywords]):
    """An op with a pass of its own."""
    loss = LogitsLoss((logits,), keywords, axis, labels)
    return loss.compute_loss(BRIER, targets=loss.check_labels(labels))


@compile_loss
def linear_brier(
    hidden: Data, kernel: Kernel, labels: Data, *, bias: Data | None = None, **keywords: Unpack[ChunkKeywords]
):
    """An op with only a reference."""
    loss = LinearLoss((LinearOperands(hidden, kernel, bias),), keywords)
    return loss.compute_loss(RowOp("brier", _compute_reference), targets=loss.check_labels(labels))
