"""The fields that the published benchmarks add to the package's `LossSpec`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from jax import Array

from jaxloss.bench import losses
from jaxloss.bench.inputs import sample_linear_operands

TORCH_IGNORE_INDEX = -100


@dataclass(frozen=True, kw_only=True)
class ExtendedLossSpec(losses.LossSpec):
    torch_loss: Callable[..., Any]
    """Maps `(torch, *tensors, mask=mask, **keywords)` to the reduced loss. PyTorch is optional, so the
    module is an argument."""
    soft_formulations: dict[str, Callable[..., Array]] = field(default_factory=dict)
    """Replaces `formulations` in a case with `soft=True`."""
    options: dict[str, Any] = field(default_factory=dict)
    """The keywords that every implementation receives in a case with `options=True`."""
    has_gradient: bool = True
    has_frozen_kernel: bool = False
    kernels: tuple[str, ...] = ()
    """The specialized kernels that implement this loss, such as "mosaic" or "liger"."""

    @property
    def is_fused_linear(self) -> bool:
        return self.sample_primals is sample_linear_operands


def extend_spec(name: str, **fields: Any) -> ExtendedLossSpec:
    """Return the package's spec for the loss `name`, with `fields` added or replaced."""
    return ExtendedLossSpec(**vars(losses.LOSS_SPECS[name]) | fields)


def compute_torch_mean(values: Any, mask: Any) -> Any:
    return values.mean() if mask is None else (values * mask).sum() / mask.sum()


def mask_torch_labels(labels: Any, mask: Any) -> Any:
    return labels if mask is None else labels.where(mask, TORCH_IGNORE_INDEX)
