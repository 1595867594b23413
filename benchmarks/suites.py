"""The cases of the published benchmarks. Every shape comes from a seed."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from benchmarks.cases import ExtendedCase

BF16 = "bfloat16"


def create_softmax_case(*shape: int, **keywords: Any) -> ExtendedCase:
    return ExtendedCase("softmax_cross_entropy", shape, **keywords)


def create_linear_case(
    token_count: int, feature_count: int, class_count: int, **keywords: Any
) -> ExtendedCase:
    return ExtendedCase(
        "linear_cross_entropy", (token_count, class_count), features=feature_count, **keywords
    )


def _add_value_only_cases(*cases: ExtendedCase) -> list[ExtendedCase]:
    return [variant for case in cases for variant in (case, replace(case, gradient=False))]


_GENERAL_CASES = (
    *_add_value_only_cases(
        create_softmax_case(48, 7),
        create_softmax_case(50000, 12),
        create_softmax_case(700, 365),
        create_softmax_case(3000, 2500),
        create_softmax_case(900, 50257),
        create_softmax_case(3000, 2500, dtype=BF16),
        create_softmax_case(300, 151936, dtype=BF16),
        create_softmax_case(3000, 2500, soft=True),
        create_softmax_case(48, 7, call="eager"),
        create_softmax_case(3000, 2500, call="eager"),
    ),
    create_softmax_case(900, 50257, dtype=BF16),
    create_softmax_case(20000, 37, soft=True),
    create_softmax_case(500, 30522, soft=True, dtype=BF16),
    create_softmax_case(3000, 2500, options=True, masked=0.2),
    create_softmax_case(500, 30522, options=True, masked=0.2, dtype=BF16),
    create_softmax_case(6, 21, 160, 160, axis=1),
    create_softmax_case(24, 100, 3000, call="vmap"),
    create_softmax_case(200, 10, call="step", features=96),
    create_softmax_case(1500, 10000, call="step", features=96),
    *_add_value_only_cases(
        ExtendedCase("sigmoid_cross_entropy", (3000, 2500)),
        ExtendedCase("mse", (3000, 2500)),
        ExtendedCase("kl_divergence", (3000, 2500)),
        ExtendedCase("js_divergence", (3000, 2500)),
        ExtendedCase("softmax_entropy", (3000, 2500)),
        ExtendedCase("softmax_cross_entropy, top-k", (3000, 2500)),
        ExtendedCase("cross_entropy", (3000, 2500)),
        ExtendedCase("mse", (48, 7), call="eager"),
    ),
    *(ExtendedCase(loss, (48, 7)) for loss in ("sigmoid_cross_entropy", "mse", "huber", "kl_divergence")),
    *(ExtendedCase(loss, (3000, 2500), BF16) for loss in ("sigmoid_cross_entropy", "mse", "kl_divergence")),
    ExtendedCase("sigmoid_cross_entropy", (3000, 2500), options=True),
    ExtendedCase("sigmoid_cross_entropy", (24, 100, 3000), call="vmap"),
    ExtendedCase("sigmoid_cross_entropy", (1500, 2000), call="step", features=96),
    ExtendedCase("sigmoid_cross_entropy", (48, 7), call="eager", gradient=False),
    ExtendedCase("mse", (3000, 2500), masked=0.2),
    ExtendedCase("mse", (1500, 2000), call="step", features=96),
    *(
        ExtendedCase(loss, (3000, 2500))
        for loss in (
            "mae",
            "huber",
            "binary_cross_entropy",
            "hinge",
            "multiclass_hinge",
            "svm_cost",
            "nn_mse_loss",
            "nn_cross_entropy_loss",
        )
    ),
    ExtendedCase("cross_entropy", (3000, 2500), soft=True),
    ExtendedCase("zero_one", (3000, 2500), gradient=False),
    *_add_value_only_cases(create_linear_case(3000, 96, 20000)),
    create_linear_case(3000, 96, 20000, dtype=BF16),
    create_linear_case(3000, 96, 20000, options=True, masked=0.2),
    create_linear_case(3000, 96, 20000, call="step"),
)

SEEDS = {"classification": 6, "domains": 5, "general": 6, "linear": 5, "post-training": 5}
"""The seeds of the published shapes. Change a suite's seed after tuning code on its shapes."""
_CLASS_COUNT_BOUNDS = (2, 17, 64, 512, 4096, 32768, 128001)


def _sample_log_uniform(rng: np.random.Generator, low: int, high: int) -> int:
    return int(np.exp(rng.uniform(np.log(low), np.log(high))))


def generate_classification_cases(seed: int) -> list[ExtendedCase]:
    """The classification losses at one shape per range of class counts, with 0.25 to 16 million elements."""
    sample_size = partial(_sample_log_uniform, np.random.default_rng(seed))
    widths = [sample_size(*bounds) for bounds in itertools.pairwise(_CLASS_COUNT_BOUNDS)]
    shapes = [(max(8, sample_size(2**18, 2**24) // width), width) for width in widths]
    templates = [
        create_softmax_case(),
        *(ExtendedCase(f"softmax_cross_entropy, {variant}", ()) for variant in ("one outlier", "smoothed")),
        create_softmax_case(soft=True),
        *(
            ExtendedCase(loss, ())
            for loss in ("kl_divergence", "multiclass_hinge", "nn_cross_entropy_loss of a softmax")
        ),
    ]
    return [replace(template, shape=shape) for template in templates for shape in shapes]


def generate_post_training_cases(seed: int) -> list[ExtendedCase]:
    """The post-training losses at three hidden sizes, with at least 3,000 tokens and 29,000 classes."""
    rng = np.random.default_rng(seed)
    losses = "linear_kl_divergence", "linear_js_divergence", "linear_token_loss, GRPO with entropy"
    cases = []
    for features in (int(rng.integers(8, 24)) * 8, 256, 2048):
        shape = int(rng.integers(3000, 3500)), int(rng.integers(29000, 34000))
        masked_fractions = (0, 0.6) if features <= 256 else (0,)
        cases += [
            ExtendedCase(loss, shape, features=features, masked=masked)
            for masked in masked_fractions
            for loss in losses
        ]
        cases.append(ExtendedCase("linear_cross_entropy, per token, frozen kernel", shape, features=features))
    return [*cases, replace(cases[0], loss="linear_cross_entropy, top-k")]


def generate_domain_cases(seed: int) -> list[ExtendedCase]:
    """The losses for forecasting, detection, embeddings, segmentation and speech recognition."""
    sample_size = partial(_sample_log_uniform, np.random.default_rng(seed))
    widths = sample_size(17, 128), sample_size(256, 4096)
    shapes = [
        (sample_size(*bounds) // width, width)
        for width, bounds in zip(widths, [(2**18, 2**20), (2**21, 2**23)], strict=True)
    ]
    losses = (
        "log_cosh",
        "pinball",
        "gaussian_nll",
        "poisson_nll",
        "poisson_nll, full",
        "sigmoid_focal",
        "softmax_focal",
        "cosine_distance",
        "triplet",
    )
    return [
        *(ExtendedCase(loss, shape) for loss in losses for shape in shapes),
        *(
            ExtendedCase(
                "dice of a softmax",
                (sample_size(2, 9), sample_size(96, 192), sample_size(96, 192), sample_size(*bounds)),
            )
            for bounds in [(2, 9), (9, 64), (64, 200)]
        ),
        *(
            ExtendedCase("ctc", (sample_size(8, 33), sample_size(150, 500), sample_size(*bounds)))
            for bounds in [(29, 33), (33, 256), (256, 2048), (2048, 5001)]
        ),
        *(
            ExtendedCase(loss, shape)
            for shape in [
                (sample_size(7000, 10000), sample_size(*bounds) * 16) for bounds in [(2, 8), (8, 33)]
            ]
            for loss in ("info_nce", "info_nce, symmetric")
        ),
    ]


def generate_general_cases(seed: int) -> list[ExtendedCase]:
    """The other losses, and every call mode."""
    return _perturb_shapes(_GENERAL_CASES, seed)


def generate_linear_cases(seed: int) -> list[ExtendedCase]:
    cases = [
        create_linear_case(4096, features, 32000, masked=masked)
        for masked in (0, 0.6)
        for features in (128, 256)
    ]
    return _perturb_shapes(cases, seed)


def _perturb_shapes(cases: Sequence[ExtendedCase], seed: int) -> list[ExtendedCase]:
    """Scale each dimension by up to 20%. Equal dimensions stay equal."""

    def perturb_size(size: int) -> int:
        return round(size * np.random.default_rng([seed, size]).uniform(0.8, 1.2))

    return [replace(case, shape=tuple(map(perturb_size, case.shape))) for case in cases]


SUITES = {
    "classification": generate_classification_cases,
    "domains": generate_domain_cases,
    "general": generate_general_cases,
    "linear": generate_linear_cases,
    "post-training": generate_post_training_cases,
}
