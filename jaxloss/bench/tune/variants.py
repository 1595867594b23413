"""The calls that a linear backend's entry also covers, but that compile to other code than the timed one."""

import functools
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxloss.bench import inputs
from jaxloss.bench.inputs import Inputs
from jaxloss.bench.losses import LossSpec
from jaxloss.bench.reference import Reference, compare_output, compute_reference
from jaxloss.bench.tune.cases import TuningCase, create_linear_spec

_MAX_FEATURE_COUNT = 768
_CLASS_COUNT = 8192  # With a bias there is one fewer, so that the last tile is partial.
_MASKED_FRACTION = 0.1
_OUTLIER_LOGIT = -120.0
# With these, the outlier's loss is still above 80.
_OPTIONS = {"temperature": 0.75, "softcap": 60.0, "z_loss": 0.01}
_LOSS_TOLERANCE = 1e-2  # As for any loss with a matmul, which may round its operands to TF32.
_MAX_NEAR_TIE_FRACTION = 0.02  # Of the predictions, which that rounding may change.


@dataclass(frozen=True, kw_only=True)
class _VariantCase(TuningCase):
    """The primals are the `LinearOperands` and a tuple that holds the bias, if there is one."""

    loss_specs: ClassVar[Mapping[str, LossSpec]] = {
        "plain": create_linear_spec(inputs.sample_labels),
        "options": create_linear_spec(inputs.sample_labels, **_OPTIONS),
    }

    has_bias: bool

    @property
    def spec(self) -> LossSpec:
        spec = super().spec

        def compute_losses(logits: Array, *arrays: Array) -> Array:
            *biases, labels = arrays
            return spec.formulations["default"](sum(biases, logits), labels)

        # The reference would otherwise slice the bias as if it had one element for each row.
        return replace(spec, formulations={"default": compute_losses}, has_independent_rows=False)

    def _sample_arguments(self, rng: np.random.Generator) -> tuple[Any, Any]:
        operands, labels = super()._sample_arguments(rng)
        return (operands, (inputs.sample_normal(rng, self.shape[-1], scale=1),) * self.has_bias), labels


class Variant(NamedTuple):
    case: _VariantCase
    is_tied: bool
    output: str
    """One of "losses" (of each token), "gradients" (of their mean) and "predictions"."""

    def __str__(self) -> str:
        tags = {"bias": self.case.has_bias, "tied": self.is_tied}
        return " ".join([self.case.loss, self.case.dtype, *filter(tags.get, tags), self.output])


def list_variants(case: TuningCase) -> list[Variant]:
    """For a matmul case. An entry with options also covers the calls without them."""
    settings = [
        *itertools.product((False, True), (False, True), ("losses", "gradients")),
        (True, True, "predictions"),
    ]
    create_case = functools.partial(
        _VariantCase,
        dtype=case.dtype,
        masked=_MASKED_FRACTION,
        features=min(case.features, _MAX_FEATURE_COUNT),
    )
    return [
        Variant(
            create_case(name, (case.shape[0], _CLASS_COUNT - has_bias), has_bias=has_bias), is_tied, output
        )
        for name in (("plain", "options") if "options" in case.loss else ("plain",))
        for has_bias, is_tied, output in settings
    ]


def check_variant(variant: Variant) -> bool:
    """Whether its output matches float64 on each sample."""
    case, samples = variant.case, _create_samples(variant.case)
    if variant.output == "gradients":
        program = jax.jit(case.build_program(_build_function(variant)))
        return all(
            compare_output(case, program(*sample.inputs), sample.reference, strict=True)[0]
            for sample in samples
        )
    if variant.output == "predictions":
        compute_loss = _build_function(variant, return_aux=True)
        predict = jax.jit(lambda *arguments: compute_loss(*arguments)[1].predictions)
        return all(
            np.mean(predict(*sample.inputs) != sample.predictions) <= _MAX_NEAR_TIE_FRACTION
            for sample in samples
        )
    compute_losses = jax.jit(_build_function(variant, reduction="none"))
    return all(
        np.allclose(compute_losses(*sample.inputs), sample.losses, _LOSS_TOLERANCE, _LOSS_TOLERANCE)
        for sample in samples
    )


def _build_function(variant: Variant, **keywords: Any) -> Callable[..., Any]:
    def compute_loss(primals: Any, labels: Array, mask: Array | None) -> Any:
        (hidden, kernel), biases = primals
        if variant.is_tied:
            embedding = jax.lax.optimization_barrier(kernel.T)
            kernel = embedding.T
        bias = biases[0] if biases else None
        return variant.case.spec.function(hidden, kernel, labels, bias=bias, where=mask, **keywords)

    return compute_loss


class _Sample(NamedTuple):
    inputs: Inputs
    reference: Reference
    losses: np.ndarray
    predictions: np.ndarray


@functools.lru_cache(maxsize=4)
def _create_samples(case: _VariantCase) -> list[_Sample]:
    """With and without a loss above 80, since the fallback for that row may replace the kernel's results."""
    (operands, biases), labels, mask = case.create_inputs()
    assert mask is not None
    mask = mask.at[0].set(True)
    column = operands.kernel[:, labels[0]].astype(jnp.float32)
    outlier = (_OUTLIER_LOGIT * column / (column**2).sum()).astype(case.dtype)
    samples = []
    for hidden in (operands.hidden, operands.hidden.at[0].set(outlier)):
        arguments = Inputs((operands._replace(hidden=hidden), biases), labels, mask)
        with jax.enable_x64(True):
            losses, predictions = jax.device_get(_evaluate_in_float64(case, *arguments))
        samples.append(_Sample(arguments, compute_reference(case, arguments), losses, predictions))
    return samples


@functools.partial(jax.jit, static_argnums=0)
def _evaluate_in_float64(case: _VariantCase, primals: Any, labels: Array, mask: Array) -> tuple[Array, Array]:
    """Each token's loss and prediction."""
    product, *biases = inputs.materialize_logits(jax.tree.map(lambda array: array.astype(float), primals))
    losses = case.spec.formulations["default"](product, *biases, labels)
    return jnp.where(mask, losses, 0), jnp.where(mask, sum(biases, product).argmax(-1), -1)
