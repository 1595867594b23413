"""Compare jaxloss, optax and PyTorch on numerical edge cases: `python -m benchmarks.accuracy`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
import torch.nn.functional as F
from tabulate import tabulate

import jaxloss

INF = np.inf
LOSSES: dict[str, tuple[Callable[..., Any], ...]] = {
    "labels": (
        jaxloss.softmax_cross_entropy,
        optax.softmax_cross_entropy_with_integer_labels,
        F.cross_entropy,
    ),
    "soft": (jaxloss.softmax_cross_entropy, optax.softmax_cross_entropy, F.cross_entropy),
    "sigmoid": (
        jaxloss.sigmoid_cross_entropy,
        optax.sigmoid_binary_cross_entropy,
        F.binary_cross_entropy_with_logits,
    ),
    "mse": (jaxloss.mse, optax.squared_error, F.mse_loss),
    "huber": (jaxloss.huber, optax.huber_loss, F.huber_loss),
    "kl": (
        jaxloss.kl_divergence,
        lambda x, z: optax.losses.kl_divergence_with_log_targets(
            jax.nn.log_softmax(x), jax.nn.log_softmax(z)
        ),
        lambda x, z: F.kl_div(x.log_softmax(-1), z.log_softmax(-1), reduction="sum", log_target=True),
    ),
    "log_cosh": (jaxloss.log_cosh, optax.log_cosh, lambda x, y: (x - y).cosh().log().mean()),
    "cosine": (
        jaxloss.cosine_distance,
        optax.cosine_distance,
        lambda x, y: 1 - F.cosine_similarity(x, y, -1),
    ),
    "ctc": (
        jaxloss.ctc,
        lambda x, y: optax.ctc_loss(x, jnp.zeros(x.shape[:2]), y, jnp.zeros(y.shape)),
        lambda x, y: F.ctc_loss(x.log_softmax(-1)[0], y[0], [x.shape[1]], [y.shape[1]], reduction="sum"),
    ),
}


class AccuracyCase(NamedTuple):
    description: str
    loss: str
    predictions: Any
    targets: Any
    expected: str
    dtype: str = "float32"
    gradient: bool = False


CASES = [
    AccuracyCase("softmax [20, 0, 0], label 0", "labels", [20, 0, 0], 0, "4.12231e-09"),
    AccuracyCase("the same, first gradient", "labels", [20, 0, 0], 0, "-4.12231e-09", gradient=True),
    AccuracyCase("softmax [1e8, 1e8, 1e8], label 0", "labels", [1e8] * 3, 0, "1.09861"),
    AccuracyCase(
        "bfloat16 softmax [20, 16, 15], label 0", "labels", [20, 16, 15], 0, "0.0247449", "bfloat16"
    ),
    AccuracyCase("float16 softmax of 70,000 zeros", "labels", [0] * 70_000, 0, "11.1563", "float16"),
    AccuracyCase("softmax [1, -inf, 2], target [0, 0, 1]", "soft", [1, -INF, 2], [0, 0, 1], "0.313262"),
    AccuracyCase("softmax [0.5, -1, 2], label -1", "labels", [0.5, -1, 2], -1, "an error"),
    AccuracyCase("sigmoid, logit inf, target 1", "sigmoid", [INF], [1], "0"),
    AccuracyCase("float16 MSE, errors [300, 0, 0, 0]", "mse", [300, 0, 0, 0], [0] * 4, "22500", "float16"),
    AccuracyCase("Huber gradient, error 1e-8", "huber", [1e-8], [0], "1e-08", gradient=True),
    AccuracyCase("Huber, [[1], [2], [4]] against [1, 2, 4]", "huber", [[1], [2], [4]], [1, 2, 4], "an error"),
    AccuracyCase("KL, [20, 0, 0] against [21, 0, 0]", "kl", [20, 0, 0], [21, 0, 0], "1.08928e-09"),
    AccuracyCase("log-cosh, error 1e-4", "log_cosh", [1e-4], [0], "5e-09"),
    AccuracyCase("cosine distance, [3e20, 4e20] against [1, 0]", "cosine", [3e20, 4e20], [1, 0], "0.4"),
    AccuracyCase("CTC, 2 frames, labels [1, 1]", "ctc", [[[0, 0]] * 2], [[1, 1]], "inf"),
    AccuracyCase("CTC, 3 frames of [0, 18], label [1]", "ctc", [[[0, 18]] * 3], [[1]], "1.523e-08"),
]


def _evaluate_in_jax(loss: Callable[..., jax.Array], case: AccuracyCase) -> float:
    targets = jnp.asarray(case.targets, int if case.loss in ("labels", "ctc") else case.dtype)
    value, gradient = jax.value_and_grad(lambda x: loss(x, targets).mean())(
        jnp.asarray(case.predictions, case.dtype)
    )
    return float(gradient.ravel()[0] if case.gradient else value)


def _evaluate_in_torch(loss: Callable[..., torch.Tensor], case: AccuracyCase) -> float:
    dtype = getattr(torch, case.dtype)
    predictions = torch.tensor(case.predictions, dtype=dtype, requires_grad=True)
    value = loss(
        predictions, torch.tensor(case.targets, dtype=torch.long if case.loss in ("labels", "ctc") else dtype)
    )
    return (torch.autograd.grad(value, predictions)[0].ravel()[0] if case.gradient else value).item()


def main() -> None:
    def format_result(evaluate: Callable[..., float], loss: Callable[..., Any], case: AccuracyCase) -> str:
        try:
            return f"{evaluate(loss, case) + 0:.6g}"
        except (ValueError, IndexError):
            return "an error"

    evaluators = (_evaluate_in_jax, _evaluate_in_jax, _evaluate_in_torch)
    rows = [
        [
            case.description,
            case.expected,
            *(
                format_result(evaluate, loss, case)
                for evaluate, loss in zip(evaluators, LOSSES[case.loss], strict=True)
            ),
        ]
        for case in CASES
    ]
    headers = [
        "Input",
        "Expected",
        "jaxloss",
        f"optax {optax.__version__}",
        f"PyTorch {torch.__version__.split('+')[0]}",
    ]
    print(tabulate(rows, headers, "github", disable_numparse=True))


if __name__ == "__main__":
    main()
