"""The calls that `tune` measures, in order of priority."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

import jaxloss
from jaxloss.bench import inputs
from jaxloss.bench.cases import Case
from jaxloss.bench.losses import LossSpec, create_ctc_spec

_ELEMENT_COUNT = 2**27  # Above any GPU's L2 cache, and a case still needs only a few GiB.
_FEATURE_COUNT = 256  # Few, so that the noise of the matmuls does not hide the kernel's time.
_MASKED_FRACTION = 0.02  # Low, because a kernel may skip masked rows.
# The first two widths give each loss a band with an odd end. The others extend and divide it.
_FIRST_WIDTHS, _LATER_WIDTHS = (50257, 262144, 32000), (128256, 8191, 1000)
# A matmul case is for the linear backends, whose speed depends on the features. It has realistic sizes.
_MATMUL_TOKEN_COUNT = 4096  # Its entries start here.
_MATMUL_FEATURE_COUNTS, _LATER_MATMUL_FEATURE_COUNTS = (768, 4096, 2560), (256, 8192)
_MAX_WEIGHT_COUNT = 2**30  # The float64 reference holds the weights and their gradient, 8 GiB each.
# The shape of the logits, and the number of labels, which is the width of a CTC entry's band.
_FIRST_CTC_SIZES = ((8, 400, 1025), 15), ((8, 400, 29), 60), ((8, 400, 1025), 160)
_LATER_CTC_SIZES = ((64, 1000, 29), 160), ((8, 1000, 5000), 400)


def _compute_cross_entropy(x: Array, targets: Array, label_smoothing: float = 0, z_loss: float = 0) -> Array:
    if targets.shape == x.shape:
        target_logit = (targets * x).sum(-1)
    else:
        target_logit = jnp.take_along_axis(x, targets[..., None], -1)[..., 0]
    log_normalizer = jax.nn.logsumexp(x, -1)
    smoothed_logit = (1 - label_smoothing) * target_logit + label_smoothing * x.mean(-1)
    return log_normalizer - smoothed_logit + z_loss * log_normalizer**2


def _compute_entropy(x: Array) -> Array:
    return -(jax.nn.softmax(x) * jax.nn.log_softmax(x)).sum(-1)


def _compute_kl(x: Array, y: Array) -> Array:
    return (jax.nn.softmax(y) * (jax.nn.log_softmax(y) - jax.nn.log_softmax(x))).sum(-1)


def _compute_js(x: Array, y: Array) -> Array:
    log_mixture = jnp.log(jax.nn.softmax(x) + jax.nn.softmax(y))
    return (_compute_kl(log_mixture, x) + _compute_kl(log_mixture, y)) / 2


def _create_spec(
    loss: Callable[..., Any], formula: Callable[..., Array], sample_constants: Callable, **options: float
) -> LossSpec:
    """`formula` receives the logits after the soft caps and the temperature, and the other `options`."""
    is_divergence = sample_constants in (inputs.sample_reals, inputs.sample_linear_operands)
    cap_names = ("softcap", "target_softcap")[: 1 + is_divergence]
    other_options = {name: options[name] for name in options.keys() - {*cap_names, "temperature"}}

    def transform_logits(x: Array, cap_name: str) -> Array:
        capped = options[cap_name] * jnp.tanh(x / options[cap_name]) if cap_name in options else x
        return capped / options.get("temperature", 1)

    def compute_losses(*arrays: Array) -> Array:
        return formula(*map(transform_logits, arrays, cap_names), *arrays[len(cap_names) :], **other_options)

    sample_primals = inputs.sample_linear_operands if "linear" in loss.__name__ else inputs.sample_reals
    formulations: dict[str, Callable[..., Array]] = {"default": compute_losses}
    return LossSpec(
        partial(loss, **options), sample_primals, sample_constants, formulations, has_class_axis=True
    )


def _create_ctc_spec(label_count: int) -> LossSpec:
    return create_ctc_spec(lambda _: label_count)


_create_softmax_spec = partial(_create_spec, jaxloss.softmax_cross_entropy, _compute_cross_entropy)
create_linear_spec = partial(_create_spec, jaxloss.linear_cross_entropy, _compute_cross_entropy)
_create_linear_kl_spec = partial(
    _create_spec, jaxloss.linear_kl_divergence, _compute_kl, inputs.sample_linear_operands
)
_create_linear_js_spec = partial(
    _create_spec, jaxloss.linear_js_divergence, _compute_js, inputs.sample_linear_operands
)
# Each value is large enough that a kernel which ignores it fails the comparison.
_TEMPERATURE = {"temperature": 1.5}
_MATMUL_OPTIONS = _TEMPERATURE | {"softcap": 8.0, "z_loss": 0.01}
_OPTIONS = _MATMUL_OPTIONS | {"label_smoothing": 0.1}
_DIVERGENCE_OPTIONS = _TEMPERATURE | {"softcap": 8.0, "target_softcap": 6.0}
_FIRST_SPECS = {
    "softmax_cross_entropy": _create_softmax_spec(inputs.sample_labels),
    "linear_cross_entropy": create_linear_spec(inputs.sample_labels),
    "kl_divergence": _create_spec(jaxloss.kl_divergence, _compute_kl, inputs.sample_reals, **_TEMPERATURE),
    "softmax_cross_entropy, options": _create_softmax_spec(inputs.sample_labels, **_OPTIONS),
    "softmax_cross_entropy, soft": _create_softmax_spec(inputs.sample_distributions),
    "softmax_entropy": _create_spec(jaxloss.softmax_entropy, _compute_entropy, lambda *_: (), **_TEMPERATURE),
    "js_divergence": _create_spec(jaxloss.js_divergence, _compute_js, inputs.sample_reals, **_TEMPERATURE),
    "linear_kl_divergence": _create_linear_kl_spec(**_TEMPERATURE),
    "linear_js_divergence": _create_linear_js_spec(**_TEMPERATURE),
}
_LATER_SPECS = {
    "linear_cross_entropy, options": create_linear_spec(inputs.sample_labels, **_OPTIONS),
    "softmax_cross_entropy, soft, options": _create_softmax_spec(inputs.sample_distributions, **_OPTIONS),
    "linear_kl_divergence, options": _create_linear_kl_spec(**_DIVERGENCE_OPTIONS),
    "linear_js_divergence, options": _create_linear_js_spec(**_DIVERGENCE_OPTIONS),
}
_MATMUL, _MATMUL_WITH_OPTIONS = "linear_cross_entropy, matmul", "linear_cross_entropy, matmul, options"
_MATMUL_SPECS = {
    _MATMUL: create_linear_spec(inputs.sample_labels),
    _MATMUL_WITH_OPTIONS: create_linear_spec(inputs.sample_labels, **_MATMUL_OPTIONS),
}
_CTC_SPECS = {
    f"ctc, {count} labels": _create_ctc_spec(count) for _, count in _FIRST_CTC_SIZES + _LATER_CTC_SIZES
}


@dataclass(frozen=True)
class TuningCase(Case):
    loss_specs: ClassVar[Mapping[str, LossSpec]] = _FIRST_SPECS | _LATER_SPECS | _MATMUL_SPECS | _CTC_SPECS

    def __str__(self) -> str:
        features = f" H={self.features}" * self.is_matmul
        return f"{self.loss} {self.dtype}{features} {'×'.join(map(str, self.shape))}"

    @property
    def is_matmul(self) -> bool:
        return self.loss in _MATMUL_SPECS

    @property
    def spec(self) -> LossSpec:
        """The gradient of a mean underflows in float16, so that any small values would match it."""
        spec = self.loss_specs[self.loss]
        if self.dtype != "float16":
            return spec
        return replace(spec, function=partial(spec.function, reduction="sum"), reduction="sum")


class Step(NamedTuple):
    case: TuningCase
    is_exhaustive: bool
    """Whether to try every candidate. Otherwise the step ends at the first of each kind that is correct."""


def create_steps() -> list[Step]:
    """One correct candidate of each case, and then the others: first in bfloat16, then in the rest."""
    steps: list[Step] = []
    for dtype in ("bfloat16", "float32", "float16"):
        cases = [
            *_create_matmul_cases(_MATMUL, dtype, _MATMUL_FEATURE_COUNTS[:2], _FIRST_WIDTHS),
            *_create_softmax_cases(_FIRST_SPECS, dtype, _FIRST_WIDTHS[:2]),
            *_create_matmul_cases(_MATMUL, dtype, _MATMUL_FEATURE_COUNTS[2:], _FIRST_WIDTHS),
            *_create_ctc_cases(dtype, _FIRST_CTC_SIZES),
            *_create_softmax_cases(_FIRST_SPECS, dtype, _FIRST_WIDTHS[2:]),
            *_create_matmul_cases(_MATMUL_WITH_OPTIONS, dtype, _MATMUL_FEATURE_COUNTS, _FIRST_WIDTHS),
            *_create_softmax_cases(_LATER_SPECS, dtype, _FIRST_WIDTHS),
            *_create_softmax_cases(_FIRST_SPECS, dtype, _LATER_WIDTHS),
            *_create_matmul_cases(_MATMUL, dtype, _MATMUL_FEATURE_COUNTS, _LATER_WIDTHS[:2]),
            *_create_matmul_cases(
                _MATMUL, dtype, _LATER_MATMUL_FEATURE_COUNTS, _FIRST_WIDTHS + _LATER_WIDTHS[:2]
            ),
            *_create_ctc_cases(dtype, _LATER_CTC_SIZES),
        ]
        steps += [Step(case, is_exhaustive) for is_exhaustive in (False, True) for case in cases]
    return sorted(steps, key=lambda step: (step.case.dtype != "bfloat16", step.is_exhaustive))


def _create_softmax_cases(
    specs: dict[str, LossSpec], dtype: str, widths: tuple[int, ...]
) -> list[TuningCase]:
    # The float64 reference then has 8 equal blocks, and compiles once.
    shapes = [(8 * math.ceil(_ELEMENT_COUNT / 8 / width), width) for width in widths]
    cases = []
    for name, spec in specs.items():
        is_linear = spec.sample_primals is inputs.sample_linear_operands
        masked = _MASKED_FRACTION if "options" in name and not is_linear else 0.0
        cases += [
            TuningCase(name, shape, dtype, masked=masked, features=_FEATURE_COUNT * is_linear)
            for shape in shapes
        ]
    return cases


def _create_matmul_cases(
    name: str, dtype: str, feature_counts: tuple[int, ...], widths: tuple[int, ...]
) -> list[TuningCase]:
    return [
        TuningCase(name, (_MATMUL_TOKEN_COUNT, width), dtype, features=feature_count)
        for width in widths
        for feature_count in feature_counts
        if feature_count * width <= _MAX_WEIGHT_COUNT
    ]


def _create_ctc_cases(dtype: str, sizes: tuple[tuple[tuple[int, ...], int], ...]) -> list[TuningCase]:
    return [TuningCase(f"ctc, {label_count} labels", shape, dtype) for shape, label_count in sizes]
