"""Every loss in each of its forms, for the conformance suite."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field

import extensions
import jax
import jax.numpy as jnp
import numpy as np
import reference
from reference import to_float64
from scipy import special

import jaxloss
from jaxloss._api.inputs import convert_to_array


def sample_reals(rng, shape, class_count):
    return rng.normal(size=shape) * 2


def sample_probabilities(rng, shape, class_count):
    return rng.uniform(0.05, 0.95, shape)


def sample_log_variances(rng, shape, class_count):
    return rng.uniform(0, 1, shape)


def sample_counts(rng, shape, class_count):
    return rng.uniform(0.5, 12, shape)


def sample_pixels(rng, shape, class_count):
    return sample_probabilities(rng, (*shape, class_count), class_count)


def sample_frames(rng, shape, class_count):
    return sample_logits(rng, (*shape, 6), class_count)


def sample_transcripts(rng, shape, class_count):
    return rng.integers(1, class_count, (*shape, 3))


def sample_frame_counts(rng, shape, class_count):
    return rng.integers(5, 7, shape)


def sample_label_counts(rng, shape, class_count):
    return rng.integers(2, 4, shape)


def sample_binary_labels(rng, shape, class_count):
    return rng.integers(0, 2, shape)


def sample_logits(rng, shape, class_count):
    return rng.normal(size=(*shape, class_count)) * 2


def sample_hidden(rng, shape, class_count):
    return rng.normal(size=(*shape, 5))


def sample_target_hidden(rng, shape, class_count):
    return rng.normal(size=(*shape, 3))


def sample_distributions(rng, shape, class_count):
    return special.softmax(rng.uniform(-1, 1, (*shape, class_count)), -1)


def sample_labels(rng, shape, class_count):
    return rng.integers(0, class_count, shape)


def sample_top_k_labels(rng, shape, class_count):
    return rng.integers(0, class_count, (*shape, 3))


def sample_top_k_probabilities(rng, shape, class_count):
    return sample_distributions(rng, shape, 3)


def sample_float_labels(rng, shape, class_count):
    return rng.integers(0, class_count, shape) * 1.0


SHARED_ARRAY_SAMPLERS = {
    "kernel": lambda rng, class_count: rng.normal(size=(5, class_count)),
    "target_kernel": lambda rng, class_count: rng.normal(size=(3, class_count)),
    "bias": lambda rng, class_count: rng.normal(size=class_count),
    "target_bias": lambda rng, class_count: rng.normal(size=class_count),
    "bonuses": lambda rng, class_count: rng.uniform(0.1, 0.3, 2),
    "class_weights": lambda rng, class_count: rng.uniform(0.5, 2, class_count),
    "params": lambda rng, class_count: rng.normal(size=3),
}
"""Samplers of the arrays that all examples share, by keyword."""


@dataclass(frozen=True, eq=False)
class Case:
    loss: Callable
    samplers: tuple
    """One for each array that has batch axes, in the order of the loss's arguments."""
    options: dict = field(default_factory=dict)
    shared_names: tuple = ()
    static_options: dict = field(default_factory=dict)
    invalid_target: float | None = None
    class_count: int = 5
    formula: Callable | None = None
    """In float64, unreduced. The default is the function in `reference` with the name of the loss."""
    adapter: Callable | None = None
    """Called as `adapter(loss, *arrays, **keywords)` if the arrays are not the leading arguments."""
    backend: str | None = None
    """The tuned backend that the conformance suite forces."""

    def __str__(self):
        tags = ["options"] * bool(self.options) + ["class_weights"] * ("class_weights" in self.shared_names)
        backend = "mosaic" if self.is_mosaic else self.backend
        target_form = self.samplers[:2][-1].__name__.removeprefix("sample_")
        return "-".join([self.name, target_form, *tags, *[backend] * bool(backend)])

    @property
    def name(self):
        return self.loss.__name__

    @property
    def is_mosaic(self):
        return self.static_options.get("implementation") == "mosaic"

    @property
    def formula_options(self):
        """The static keywords that change the formula."""
        return {
            name: self.static_options[name]
            for name in self.static_options.keys() & {"full", "p", "symmetric"}
        }

    def has_parameter(self, keyword):
        return keyword in inspect.signature(self.loss).parameters

    def filter_keywords(self, **keywords):
        return {name: value for name, value in keywords.items() if self.has_parameter(name)}

    @property
    def parameters(self):
        """The numeric arguments that have no batch axes."""
        arrays = {
            name: SHARED_ARRAY_SAMPLERS[name](np.random.default_rng(len(name)), self.class_count)
            for name in self.shared_names
        }
        return self.options | {name: np.float32(array) for name, array in arrays.items()}

    def make_data(self, shape=(4, 3), seed=0):
        rng = np.random.default_rng(seed)
        arrays = (np.asarray(sampler(rng, shape, self.class_count)) for sampler in self.samplers)
        return [array.astype(np.float32 if array.dtype.kind == "f" else np.int32) for array in arrays]

    def __call__(self, *arrays, **keywords):
        keywords = self.parameters | self.static_options | keywords
        if self.adapter:
            return self.adapter(self.loss, *arrays, **keywords)
        names = [
            name for name in inspect.signature(self.loss).parameters if name not in SHARED_ARRAY_SAMPLERS
        ]
        return self.loss(**dict(zip(names, arrays, strict=False)), **keywords)

    def compute_expected(self, *arrays, where=True, weights=1.0, reduction="mean", **parameters):
        """The expected result of a call with the same arguments, in float64."""
        arrays, parameters = list(map(to_float64, arrays)), self.parameters | parameters
        if self.samplers[1:2] == (sample_top_k_labels,):
            arrays = [arrays[0], reference.densify_labels(*arrays[1:], self.class_count)]
        parameters = {name: to_float64(value) for name, value in parameters.items()}
        class_weights, params, loss_coefficient = (
            parameters.pop(name, None) for name in ("class_weights", "params", "C")
        )
        parameters |= self.formula_options | ({"where": where} if self.name == "info_nce" else {})
        losses = (self.formula or getattr(reference, self.name))(*arrays, **parameters)
        weights = np.broadcast_to(to_float64(weights) * where, losses.shape)
        if class_weights is not None:
            weights = weights * (
                reference.to_distribution(arrays[1], (*losses.shape, self.class_count)) @ class_weights
            )
        total = (losses * weights).sum()
        if params is not None:
            return params @ params + (1 if loss_coefficient is None else loss_coefficient) * total
        return {"none": losses * weights, "sum": total, "mean": total / max(weights.sum(), 1e-30)}[reduction]


def call_with_label_probabilities(loss, first, labels, probabilities, **keywords):
    kernel = [keywords.pop("kernel")] if "kernel" in keywords else []
    return loss(first, *kernel, labels, label_probabilities=probabilities, **keywords)


def call_with_policy_loss(loss, hidden, labels, advantages, *, kernel, bonuses=(0.1, 0.1), **keywords):
    """The token loss closes over `bonuses`, which may be traced, and uses every field of `Token`."""

    def token_loss(token, advantage):
        ratio, bonus = jnp.exp(0.3 * (1 + token.log_prob)), jnp.asarray(bonuses).astype(advantage.dtype)
        return 9 + advantage * ratio - bonus[0] * token.entropy + 0.1 * bonus[1] * token.logsumexp**2

    return loss(token_loss, hidden, kernel, labels, advantages, **keywords)


def call_with_pixels_last(loss, first, second, **keywords):
    """Call `dice` with the pixels on the last axis, padding the batch axes to two with axes of size 1."""
    first, second = (
        array if isinstance(array, jax.Array) else convert_to_array(array, "data")
        for array in (first, second)
    )
    new_axes = (None,) * (3 - first.ndim)
    for name in keywords.keys() & {"where", "weights"}:
        value = convert_to_array(keywords[name], name)
        keywords[name] = value[new_axes] if np.ndim(value) else value
    losses = loss(first[new_axes], second[new_axes], axis=1, **keywords)
    return losses[(0,) * len(new_axes)] if losses.ndim else losses


BINARY_OPTIONS = {"label_smoothing": 0.1, "pos_weight": 2.5}
SOFTMAX_OPTIONS = {"label_smoothing": 0.1, "z_loss": 0.01, "softcap": 4.0, "temperature": 0.75}
TRANSFORM_OPTIONS = {"softcap": 4.0, "temperature": 1.5}
BOTH_KERNELS = "kernel", "target_kernel"
MOSAIC, CHUNKED, CLASS_WEIGHTS = {"implementation": "mosaic"}, {"chunk_size": 5}, ("class_weights",)
softmax, linear, nn = (
    jaxloss.softmax_cross_entropy,
    jaxloss.linear_cross_entropy,
    jaxloss.nn_cross_entropy_loss,
)
CASES = [
    Case(jaxloss.mse, (sample_reals, sample_reals)),
    Case(jaxloss.mae, (sample_reals, sample_reals)),
    Case(jaxloss.huber, (sample_reals, sample_reals), {"delta": 1.5}),
    Case(jaxloss.log_cosh, (sample_reals, sample_reals)),
    Case(jaxloss.pinball, (sample_reals, sample_reals), {"quantile": 0.75}),
    Case(
        jaxloss.gaussian_nll,
        (sample_reals, sample_reals, sample_log_variances),
        static_options={"full": True},
    ),
    Case(
        jaxloss.poisson_nll, (sample_reals, sample_counts), static_options={"full": True}, invalid_target=-1
    ),
    Case(
        jaxloss.sigmoid_focal,
        (sample_reals, sample_probabilities),
        {"gamma": 1.5, "alpha": 0.25},
        invalid_target=1.5,
    ),
    Case(
        jaxloss.softmax_focal, (sample_logits, sample_labels), {"gamma": 1.5}, CLASS_WEIGHTS, invalid_target=5
    ),
    Case(jaxloss.cosine_distance, (sample_logits, sample_logits)),
    Case(jaxloss.triplet, (sample_logits, sample_logits, sample_logits), {"margin": 1.5}),
    Case(
        jaxloss.info_nce,
        (sample_hidden, sample_hidden),
        {"temperature": 0.75},
        static_options={"symmetric": True},
    ),
    Case(
        jaxloss.dice,
        (sample_pixels, sample_pixels),
        {"alpha": 0.25, "beta": 0.75, "smooth": 0.5},
        invalid_target=1.5,
        adapter=call_with_pixels_last,
    ),
    Case(
        jaxloss.ctc,
        (sample_frames, sample_transcripts, sample_frame_counts, sample_label_counts),
        invalid_target=5,
    ),
    Case(jaxloss.binary_cross_entropy, (sample_probabilities, sample_binary_labels), invalid_target=2),
    Case(
        jaxloss.binary_cross_entropy,
        (sample_probabilities, sample_probabilities),
        BINARY_OPTIONS,
        invalid_target=-0.5,
    ),
    Case(jaxloss.sigmoid_cross_entropy, (sample_reals, sample_binary_labels), invalid_target=-1),
    Case(
        jaxloss.sigmoid_cross_entropy,
        (sample_reals, sample_probabilities),
        BINARY_OPTIONS,
        invalid_target=1.5,
    ),
    Case(jaxloss.cross_entropy, (sample_distributions, sample_labels), invalid_target=5),
    Case(
        jaxloss.cross_entropy,
        (sample_distributions, sample_distributions),
        {"label_smoothing": 0.1},
        CLASS_WEIGHTS,
        invalid_target=-0.5,
    ),
    Case(softmax, (sample_logits, sample_labels), invalid_target=-1),
    Case(
        softmax,
        (sample_logits, sample_labels),
        SOFTMAX_OPTIONS,
        CLASS_WEIGHTS,
        invalid_target=700,
        class_count=700,
    ),
    Case(softmax, (sample_logits, sample_distributions), invalid_target=1.5),
    Case(softmax, (sample_logits, sample_distributions), SOFTMAX_OPTIONS, CLASS_WEIGHTS, invalid_target=-0.5),
    Case(
        softmax,
        (sample_logits, sample_labels),
        SOFTMAX_OPTIONS,
        static_options=MOSAIC,
        invalid_target=301,
        class_count=301,
    ),
    Case(linear, (sample_hidden, sample_labels), {}, ("kernel",), CHUNKED, invalid_target=7, class_count=7),
    Case(
        linear,
        (sample_hidden, sample_labels),
        SOFTMAX_OPTIONS,
        ("kernel", "bias", *CLASS_WEIGHTS),
        CHUNKED,
        invalid_target=-1,
    ),
    Case(
        softmax,
        (sample_logits, sample_top_k_labels, sample_top_k_probabilities),
        SOFTMAX_OPTIONS,
        CLASS_WEIGHTS,
        invalid_target=5,
        adapter=call_with_label_probabilities,
    ),
    Case(
        linear,
        (sample_hidden, sample_top_k_labels, sample_top_k_probabilities),
        {},
        ("kernel",),
        CHUNKED,
        invalid_target=-1,
        adapter=call_with_label_probabilities,
    ),
    Case(
        linear,
        (sample_hidden, sample_labels),
        TRANSFORM_OPTIONS | {"z_loss": 0.01},
        ("kernel", "bias", *CLASS_WEIGHTS),
        MOSAIC | CHUNKED,
        invalid_target=-1,
        class_count=257,
    ),
    Case(jaxloss.softmax_entropy, (sample_logits,), {"temperature": 1.5}),
    Case(jaxloss.kl_divergence, (sample_logits, sample_logits), {"temperature": 1.5}),
    Case(jaxloss.js_divergence, (sample_logits, sample_logits), {"beta": 0.25}),
    Case(
        jaxloss.kl_divergence,
        (sample_logits, sample_logits),
        {"temperature": 1.5},
        static_options=MOSAIC,
        class_count=256,
    ),
    Case(jaxloss.linear_kl_divergence, (sample_hidden, sample_target_hidden), {}, BOTH_KERNELS, CHUNKED),
    Case(
        jaxloss.linear_js_divergence,
        (sample_hidden, sample_target_hidden),
        TRANSFORM_OPTIONS | {"target_softcap": 3.0, "beta": 0.75},
        (*BOTH_KERNELS, "bias", "target_bias"),
        CHUNKED,
    ),
    Case(
        jaxloss.linear_token_loss,
        (sample_hidden, sample_labels, sample_reals),
        TRANSFORM_OPTIONS,
        ("kernel", "bias", "bonuses"),
        CHUNKED,
        invalid_target=5,
        formula=reference.compute_policy_loss,
        adapter=call_with_policy_loss,
    ),
    Case(jaxloss.hinge, (sample_reals, sample_binary_labels), invalid_target=2),
    Case(jaxloss.hinge, (sample_logits, sample_labels), invalid_target=5),
    Case(
        jaxloss.svm_cost,
        (sample_reals, sample_binary_labels),
        {"C": 1.5},
        ("params",),
        invalid_target=2,
        formula=reference.hinge,
    ),
    Case(jaxloss.zero_one, (sample_float_labels, sample_float_labels), invalid_target=0.5),
    Case(jaxloss.zero_one, (sample_logits, sample_labels), invalid_target=-100),
    Case(jaxloss.nn_mse_loss, (sample_reals, sample_reals), formula=reference.mse),
    Case(
        nn,
        (sample_probabilities, sample_binary_labels),
        invalid_target=2,
        formula=reference.binary_cross_entropy,
    ),
    Case(nn, (sample_distributions, sample_labels), invalid_target=5, formula=reference.cross_entropy),
    Case(
        nn, (sample_distributions, sample_distributions), invalid_target=1.5, formula=reference.cross_entropy
    ),
    Case(extensions.cauchy, (sample_reals, sample_reals), {"scale": 1.5}),
    Case(extensions.poly1, (sample_logits, sample_labels), {"temperature": 1.5}, invalid_target=5),
    Case(
        extensions.poly1,
        (sample_logits, sample_labels),
        static_options=MOSAIC,
        invalid_target=-1,
        class_count=256,
    ),
    Case(extensions.linear_poly1, (sample_hidden, sample_labels), {}, ("kernel",), CHUNKED, invalid_target=5),
    Case(extensions.brier, (sample_logits, sample_labels), invalid_target=5),
    Case(
        extensions.linear_brier,
        (sample_hidden, sample_labels),
        {},
        ("kernel", "bias"),
        CHUNKED,
        invalid_target=5,
    ),
]
