"""Check the fused linear losses against float64 PyTorch: `python -m benchmarks.distilgpt2`.

It downloads distilbert/distilgpt2 and openai-community/gpt2. The text is Python's own documentation.
Without a GPU, the linear kernel takes some minutes in the interpreter, and needs `PJRT_NPROC=4`.
"""

import contextlib
import math
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F
from jax.experimental.pallas import mosaic_gpu as plgpu
from tabulate import tabulate
from transformers import AutoModel, AutoTokenizer

import jaxloss
from benchmarks.losses.post_training import ENTROPY_BONUS, compute_grpo_loss

STUDENT, TEACHER = "distilbert/distilgpt2", "openai-community/gpt2"
TOLERANCE, TEMPERATURE, STEP_SIZE = 1e-4, 2.0, 1e-3
KERNEL_TOKEN_COUNT, MAX_ERROR_RATIO = 128, 2


class LossPair(NamedTuple):
    jaxloss_loss: Callable[..., jax.Array]
    """Takes the student's hidden states and kernel, and the common keywords."""
    torch_loss: Callable[[torch.Tensor], torch.Tensor]
    """Maps the student's logits to per-token losses."""


def _compute_linear_operands(name: str, batch: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the hidden states that predict the next token, and the tied embedding."""
    model = AutoModel.from_pretrained(name).eval()
    with torch.no_grad():
        return model(**batch).last_hidden_state[:, :-1].numpy(), model.wte.weight.detach().numpy()


def _compute_logits(hidden: Any, embedding: Any) -> torch.Tensor:
    return torch.as_tensor(hidden).double() @ torch.as_tensor(embedding).double().T


def _build_loss_pairs(student: tuple, teacher: tuple, labels: np.ndarray) -> dict[str, LossPair]:
    def gather_log_probs(logits: torch.Tensor) -> torch.Tensor:
        return logits.log_softmax(-1).gather(-1, torch.as_tensor(labels)[..., None])[..., 0]

    log_q, target = (_compute_logits(*teacher) / TEMPERATURE).log_softmax(-1), (teacher[0], teacher[1].T)

    def compute_kl(log_target: torch.Tensor, log_probs: torch.Tensor) -> torch.Tensor:
        return F.kl_div(log_probs, log_target, reduction="none", log_target=True).sum(-1)

    def compute_tempered_log_probs(logits: torch.Tensor) -> torch.Tensor:
        return (logits / TEMPERATURE).log_softmax(-1)

    def compute_js(log_p: torch.Tensor) -> torch.Tensor:
        log_m = torch.logaddexp(log_p, log_q) - math.log(2)
        return (compute_kl(log_p, log_m) + compute_kl(log_q, log_m)) / 2

    # The rollouts are from a policy near the student, so that some ratios are clipped.
    # The teacher is the reference.
    old_log_probs = gather_log_probs(_compute_logits(*student)).numpy() + np.random.default_rng(0).normal(
        0, 0.2, labels.shape
    )
    rollouts = [
        np.float32(array)
        for array in (
            old_log_probs,
            gather_log_probs(_compute_logits(*teacher)).numpy(),
            [[1.3], [-0.4], [0.2], [-1.1]],
        )
    ]

    def compute_grpo(token: jaxloss.Token, *data: jax.Array) -> jax.Array:
        return compute_grpo_loss(jnp, token.log_prob, *data) - ENTROPY_BONUS * token.entropy

    def compute_torch_grpo(logits: torch.Tensor) -> torch.Tensor:
        entropy = torch.distributions.Categorical(logits=logits).entropy()
        data = (torch.as_tensor(array).double() for array in rollouts)
        return compute_grpo_loss(torch, gather_log_probs(logits), *data) - ENTROPY_BONUS * entropy

    return {
        "cross-entropy": LossPair(
            lambda hidden, kernel, **keywords: jaxloss.linear_cross_entropy(
                hidden, kernel, labels, **keywords
            ),
            lambda x: -gather_log_probs(x),
        ),
        "forward KL": LossPair(
            lambda hidden, kernel, **keywords: jaxloss.linear_kl_divergence(
                hidden, kernel, *target, temperature=TEMPERATURE, **keywords
            ),
            lambda x: compute_kl(log_q, compute_tempered_log_probs(x)),
        ),
        "reverse KL": LossPair(
            lambda hidden, kernel, **keywords: jaxloss.linear_kl_divergence(
                *target, hidden, kernel, temperature=TEMPERATURE, **keywords
            ),
            lambda x: compute_kl(compute_tempered_log_probs(x), log_q),
        ),
        "JS": LossPair(
            lambda hidden, kernel, **keywords: jaxloss.linear_js_divergence(
                hidden, kernel, *target, temperature=TEMPERATURE, **keywords
            ),
            lambda x: compute_js(compute_tempered_log_probs(x)),
        ),
        "GRPO": LossPair(
            lambda hidden, kernel, **keywords: jaxloss.linear_token_loss(
                compute_grpo, hidden, kernel, labels, *rollouts, **keywords
            ),
            compute_torch_grpo,
        ),
    }


def _compare_losses(pair: LossPair, student: tuple, mask: np.ndarray) -> list[float]:
    """Return the loss before and after a step on the kernel, and the errors of the loss and gradients."""
    value_and_grad = jax.value_and_grad(
        lambda hidden, embedding: pair.jaxloss_loss(hidden, embedding.T, where=mask, precision="highest"),
        (0, 1),
    )
    value, gradients = value_and_grad(*student)
    value_after_step = value_and_grad(
        student[0], student[1] - STEP_SIZE * gradients[1] / jnp.linalg.norm(gradients[1])
    )[0]

    leaves = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in student]
    expected = pair.torch_loss(_compute_logits(*leaves))[torch.as_tensor(mask)].mean()
    pairs = zip((value, *gradients), (expected.detach(), *torch.autograd.grad(expected, leaves)), strict=True)
    errors = (
        abs(np.asarray(actual) - exact.numpy()).max() / abs(exact.numpy()).max() for actual, exact in pairs
    )
    return [float(array) for array in (value, value_after_step, *errors)]


def _measure_bfloat16_errors(student: tuple, labels: np.ndarray, implementation: Any) -> list[float]:
    """Return the largest error of a token's cross-entropy, and each gradient's relative to its norm."""
    hidden, embedding = (jnp.asarray(array, jnp.bfloat16) for array in student)

    def compute_sum(weights: jax.Array, hidden: jax.Array, embedding: jax.Array) -> jax.Array:
        return jaxloss.linear_cross_entropy(
            hidden, embedding.T, labels, weights=weights, reduction="sum", implementation=implementation
        )

    interpreter = plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True))
    with contextlib.nullcontext() if jax.default_backend() == "gpu" else interpreter:
        # The gradient for each weight is its token's loss.
        results = jax.jit(jax.grad(compute_sum, (0, 1, 2)))(jnp.ones(len(labels)), hidden, embedding)
        losses, *gradients = (torch.tensor(np.asarray(array, np.float64)) for array in results)
    leaves = [
        torch.tensor(np.asarray(array, np.float64), requires_grad=True) for array in (hidden, embedding)
    ]
    expected = F.cross_entropy(_compute_logits(*leaves), torch.as_tensor(labels), reduction="none")
    pairs = zip(gradients, torch.autograd.grad(expected.sum(), leaves), strict=True)
    errors = ((actual - exact).norm() / exact.norm() for actual, exact in pairs)
    return [float(error) for error in (abs(losses - expected.detach()).max(), *errors)]


def _check_linear_kernel(student: tuple, labels: np.ndarray) -> None:
    """On one tile of tokens, beside XLA's chunks of float32 logits."""
    operands, labels = (student[0][0, :KERNEL_TOKEN_COUNT], student[1]), labels[0, :KERNEL_TOKEN_COUNT]
    rows = {name: _measure_bfloat16_errors(operands, labels, name) for name in ("mosaic", "xla")}
    headers = ["bfloat16 cross-entropy", "error: a token's loss", "hidden", "kernel"]
    print(tabulate([[name, *row] for name, row in rows.items()], headers, "github", floatfmt=".1e"))
    if not np.all(np.array(rows["mosaic"]) < MAX_ERROR_RATIO * np.array(rows["xla"])):
        raise SystemExit(f"An error of the linear kernel exceeds {MAX_ERROR_RATIO} times XLA's.")


def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained(STUDENT)
    tokenizer.pad_token = tokenizer.eos_token
    texts = [topics[name] for name in ("exceptions", "truth", "pass", "lambda")]
    batch = tokenizer(texts, padding=True, truncation=True, max_length=256, return_tensors="pt")
    labels, mask = batch.input_ids[:, 1:].numpy(), batch.attention_mask[:, 1:].numpy() == 1
    student, teacher = _compute_linear_operands(STUDENT, batch), _compute_linear_operands(TEACHER, batch)

    rows = {
        name: _compare_losses(pair, student, mask)
        for name, pair in _build_loss_pairs(student, teacher, labels).items()
    }
    headers = [f"{mask.sum()} tokens", "loss", "after a step", "error: loss", "hidden", "kernel"]
    formats = "", ".5f", ".5f", ".1e", ".1e", ".1e"
    print(tabulate([[name, *row] for name, row in rows.items()], headers, "github", floatfmt=formats))
    if not all(after < before and np.max(errors) < TOLERANCE for before, after, *errors in rows.values()):
        raise SystemExit(
            f"A relative error exceeds {TOLERANCE}, or a gradient step did not decrease the loss."
        )
    _check_linear_kernel(student, labels)


if __name__ == "__main__":
    main()
