"""Liger's losses, as functions of the tensors `(primals, constants, mask)`."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from benchmarks.losses.post_training import CLIP_EPSILON, KL_PENALTY, get_sequence_length
from benchmarks.losses.spec import mask_torch_labels


def _compute_cross_entropy(
    logits: torch.Tensor, labels: torch.Tensor, mask: torch.Tensor | None
) -> torch.Tensor:
    from liger_kernel.transformers import LigerCrossEntropyLoss

    return LigerCrossEntropyLoss()(logits, mask_torch_labels(labels, mask))


def _compute_linear_cross_entropy(
    operands: Any, labels: torch.Tensor, mask: torch.Tensor | None
) -> torch.Tensor:
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    return LigerFusedLinearCrossEntropyLoss()(
        operands.kernel.T, operands.hidden, mask_torch_labels(labels, mask)
    )


def _compute_divergence(beta: float, student: Any, teacher: Any, mask: torch.Tensor | None) -> torch.Tensor:
    """With `beta=0`, Liger computes the forward KL divergence."""
    from liger_kernel.transformers import LigerFusedLinearJSD

    labels = None if mask is None else mask_torch_labels(torch.zeros_like(mask, dtype=torch.long), mask)
    return LigerFusedLinearJSD(beta)(
        student.hidden, student.kernel.T, teacher.hidden, teacher.kernel.T, labels
    )


def _compute_grpo(
    operands: Any, rollouts: tuple[torch.Tensor, ...], mask: torch.Tensor | None
) -> torch.Tensor:
    from liger_kernel.chunked_loss import LigerFusedLinearGRPOLoss

    token_mask = torch.ones_like(rollouts[1]) if mask is None else mask.float()
    hidden, token_mask, labels, old_log_probs, reference_log_probs, advantages = (
        tensor.unflatten(0, (-1, get_sequence_length(len(tensor))))
        for tensor in (operands.hidden, token_mask, *rollouts)
    )
    loss = LigerFusedLinearGRPOLoss(
        KL_PENALTY, epsilon_low=CLIP_EPSILON, epsilon_high=CLIP_EPSILON, loss_type="bnpo"
    )
    return loss(
        hidden,
        operands.kernel.T,
        labels,
        token_mask,
        advantages[:, 0],
        ref_per_token_logps=reference_log_probs,
        old_per_token_logps=old_log_probs,
    )[0]


LOSSES: dict[str, Callable[..., torch.Tensor]] = {
    "liger": _compute_cross_entropy,
    "liger linear": _compute_linear_cross_entropy,
    "liger kl": functools.partial(_compute_divergence, 0.0),
    "liger js": functools.partial(_compute_divergence, 0.5),
    "liger grpo": _compute_grpo,
}
