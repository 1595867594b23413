"""The GPU jobs, in order of priority."""

import importlib.util
from typing import Any

import jax

from benchmarks.cases import ExtendedCase
from benchmarks.gpu.comparison import ComparisonJob
from benchmarks.gpu.testing import PytestJob
from benchmarks.losses import post_training
from benchmarks.losses.registry import LOSS_SPECS
from benchmarks.suites import BF16, create_linear_case, create_softmax_case
from jaxloss._backends.mosaic_gpu.launch import MIN_CLASS_COUNT
from jaxloss.bench import report
from jaxloss.bench.inputs import Inputs
from jaxloss.bench.isolation import ProgressCallback
from jaxloss.bench.measure import Builders, create_jax_builder

_HAS_TORCH = importlib.util.find_spec("torch") is not None
_CLASS_COUNTS = (131072, 32000, 50257, 262144)
_TARGET_CASES = [
    *(create_softmax_case(8192, class_count, dtype=BF16) for class_count in _CLASS_COUNTS),
    *(create_linear_case(8192, 2560, 128256, dtype=BF16, masked=masked) for masked in (0, 0.6)),
    create_linear_case(8192, 768, 50257, dtype=BF16),
    create_linear_case(8192, 2560, 128256, dtype=BF16, gradient=False),
    *(create_softmax_case(8192, class_count, dtype=BF16, gradient=False) for class_count in _CLASS_COUNTS),
]
_POST_TRAINING_CASES = [
    ExtendedCase(name, (8192, 128256), BF16, features=2560, masked=masked)
    for masked in (0, 0.6)
    for name, spec in post_training.LOSS_SPECS.items()
    if spec.is_fused_linear and not (masked and spec.has_frozen_kernel)
]
_OTHER_SHAPE_CASES = [
    ExtendedCase("dice of a softmax", (16, 512, 512, 21)),
    *(ExtendedCase("ctc", (64, 1000, class_count)) for class_count in (32, 5000)),
    *(ExtendedCase(loss, (16384, 512)) for loss in ("info_nce", "info_nce, symmetric")),
]


def get_environment(_: ProgressCallback) -> dict[str, Any]:
    """Describe the device and versions. This initializes JAX, so it must run in a subprocess."""
    return report.get_environment(("torch",) if _HAS_TORCH else ()) | {"platform": jax.default_backend()}


def _get_backend_builders(case: ExtendedCase, inputs: Inputs) -> Builders:
    if "mosaic" not in case.spec.kernels or case.shape[-1] < MIN_CLASS_COUNT:
        return {}
    return {
        f"jaxloss {name}": create_jax_builder(case, inputs, case.build_jaxloss_function(implementation=name))
        for name in ("xla", "mosaic")
    }


def _get_baseline_builders(case: ExtendedCase, inputs: Inputs) -> Builders:
    from benchmarks import baselines  # It initializes JAX, which only a job's subprocess may do.

    return baselines.get_builders(case, inputs)


def _create_general_cases() -> list[ExtendedCase]:
    covered_losses = {case.loss for case in (*_TARGET_CASES, *_POST_TRAINING_CASES, *_OTHER_SHAPE_CASES)}
    return [
        create_softmax_case(32, 10),
        create_softmax_case(65536, 10),
        create_softmax_case(256, 1000),
        create_softmax_case(8192, 50257),
        *_OTHER_SHAPE_CASES,
    ] + [
        ExtendedCase(name, (8192, 8192), gradient=spec.has_gradient, features=1024 * spec.is_fused_linear)
        for name, spec in LOSS_SPECS.items()
        if name not in covered_losses
    ]


def create_jobs() -> list[PytestJob | ComparisonJob]:
    """PyTorch runs the target cases in separate jobs, so that its failures cannot affect the optax ratios."""
    baselines = (_get_baseline_builders,) if _HAS_TORCH else ()
    return [
        PytestJob("mosaic", "mosaic or kernel.py", 150),
        *(ComparisonJob("targets", case, (_get_backend_builders,)) for case in _TARGET_CASES),
        *(ComparisonJob("baselines", case, baselines) for case in _TARGET_CASES if baselines),
        *(
            ComparisonJob("post-training", case, (_get_backend_builders, *baselines))
            for case in _POST_TRAINING_CASES
        ),
        PytestJob("others", "not mosaic and not kernel.py", 300),
        *(
            ComparisonJob("general", case, (_get_backend_builders, *baselines))
            for case in _create_general_cases()
        ),
    ]
