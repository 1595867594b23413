"""The PyTorch, Liger and tokamax baselines."""

import functools
import importlib.util
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import torch
import torch.nn.functional as F

from benchmarks import liger
from benchmarks.cases import JAXLOSS_NO_DONATION, STEP_LEARNING_RATE, ExtendedCase
from benchmarks.losses.spec import mask_torch_labels
from benchmarks.training import MlpTask
from jaxloss.bench.inputs import Inputs, LinearOperands, is_linear_operands, materialize_logits
from jaxloss.bench.measure import Builders, create_jax_builder
from jaxloss.bench.timing import Implementation
from jaxloss.bench.training import TrainingTask

DEVICE = "cuda" if jax.default_backend() == "gpu" else "cpu"


def filter_installed(*packages: str) -> tuple[str, ...]:
    return tuple(package for package in packages if importlib.util.find_spec(package))


def _convert_to_tensor(array: jax.Array | torch.Tensor) -> torch.Tensor:
    if isinstance(array, torch.Tensor):
        return array
    tensor = torch.from_dlpack(array)
    return tensor.long() if array.dtype == np.int32 else tensor.clone() if DEVICE == "cpu" else tensor


def _synchronize_device(output: Any) -> Any:
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return output


def _build_torch_function(case: ExtendedCase) -> Callable[..., torch.Tensor]:
    """Half precision is upcast to float32 first, as it is for optax."""
    torch_loss, keywords = case.spec.torch_loss, case.keywords

    def compute_loss(primals: Any, constants: Any, mask: torch.Tensor | None) -> torch.Tensor:
        tensors = materialize_logits((primals, constants))
        tensors = [tensor.float() if tensor.is_floating_point() else tensor for tensor in tensors]
        if case.call == "vmap":
            tensors = [tensor.flatten(0, 1) for tensor in tensors]
        return torch_loss(torch, *tensors, mask=mask, **keywords)

    return compute_loss


def _build_torch_implementation(
    case: ExtendedCase, inputs: Inputs, function: Callable[..., torch.Tensor], compiled: bool = False
) -> Implementation:
    primals, constants, mask = jax.tree.map(_convert_to_tensor, inputs)
    leaves = [leaf.requires_grad_(case.gradient) for leaf in jax.tree.leaves(primals)]
    # PyTorch flattens the batch axis instead of mapping over it.
    unmapped_case = replace(case, call="jit") if case.call == "vmap" else case
    objective = unmapped_case.build_objective(function, F.relu, torch.detach)
    if compiled:
        torch.compiler.reset()
        objective = torch.compile(objective, dynamic=False)

    def run_program() -> tuple:
        value: Any = objective(primals, constants, mask)
        if not case.gradient:
            return (value,)
        gradients = torch.autograd.grad(value, leaves, materialize_grads=True)
        if case.call != "step":
            return value, gradients
        pairs = zip(leaves, gradients, strict=True)
        return value, gradients, [leaf.detach().add(grad, alpha=-STEP_LEARNING_RATE) for leaf, grad in pairs]

    return Implementation(run_program, _synchronize_device)


def _compute_torch_fused_loss(operands: Any, labels: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
    labels, options = mask_torch_labels(labels, mask), torch.nn.LinearCrossEntropyOptions()
    return F.linear_cross_entropy(operands.hidden, operands.kernel.T, labels, options=options)


def _build_liger_implementation(
    case: ExtendedCase, inputs: Inputs, function: Callable[..., torch.Tensor]
) -> Implementation:
    def copy_argument(argument: Any) -> Any:
        """Liger overwrites the logits with their gradient, and expects a [classes, features] weight."""
        if not is_linear_operands(argument):
            return _convert_to_tensor(argument).clone()
        hidden, kernel = map(_convert_to_tensor, argument)
        return LinearOperands(hidden, kernel.T.contiguous().T)

    return _build_torch_implementation(
        case, jax.tree.map(copy_argument, inputs, is_leaf=is_linear_operands), function
    )


def _compute_tokamax_loss(operands: Any, labels: jax.Array, mask: jax.Array | None) -> jax.Array:
    import tokamax

    loss = functools.partial(
        tokamax.linear_softmax_cross_entropy_loss,
        operands.hidden,
        labels,
        operands.kernel,
        implementation="xla",
    )
    return loss(reduction="mean") if mask is None else loss(reduction="none").mean(where=mask)


def get_builders(case: ExtendedCase, inputs: Inputs) -> Builders:
    function, kernels = _build_torch_function(case), () if case.options else case.spec.kernels
    build_torch = functools.partial(_build_torch_implementation, case, inputs)
    builders: Builders = {"torch": lambda: build_torch(function)}
    if case.call != "eager":
        builders["torch.compile"] = lambda: build_torch(function, compiled=True)
        if case.gradient and DEVICE == "cpu" and not case.features:
            # PyTorch cannot reuse an output buffer, so it is compared with jaxloss without donation.
            builders[JAXLOSS_NO_DONATION] = create_jax_builder(
                case, inputs, case.build_jaxloss_function(), donate=False
            )
    if "torch fused" in kernels and hasattr(F, "linear_cross_entropy"):
        builders["torch fused"] = lambda: build_torch(_compute_torch_fused_loss)
    if "tokamax" in kernels and filter_installed("tokamax"):
        builders["tokamax"] = create_jax_builder(case, inputs, _compute_tokamax_loss)
    liger_supports_case = case.call == "jit" and case.axis == -1 and not case.soft
    if liger_supports_case and DEVICE == "cuda" and filter_installed("liger_kernel"):
        for name in liger.LOSSES.keys() & kernels:
            builders["liger"] = functools.partial(
                _build_liger_implementation, case, inputs, liger.LOSSES[name]
            )
    return builders


def build_training_loop(task: TrainingTask) -> Implementation:
    batches = task.split_batches(tuple(map(_convert_to_tensor, jax.device_put(task.create_data()))))
    initial_params = task.init_params()
    use_adam = isinstance(task, MlpTask) and task.use_adam

    def compute_loss(params: Any, examples: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        if isinstance(task, MlpTask):
            return F.cross_entropy(task.compute_logits(params, examples, F.relu), targets)
        return F.mse_loss(params * examples, targets)

    def run_loop() -> torch.Tensor:
        params = jax.tree.map(
            lambda array: _convert_to_tensor(array).clone().requires_grad_(), initial_params
        )
        create_optimizer = functools.partial(torch.optim.Adam, fused=True) if use_adam else torch.optim.SGD
        optimizer = create_optimizer(jax.tree.leaves(params), task.learning_rate)
        for batch in task.cycle_batches(batches):
            optimizer.zero_grad()
            loss = compute_loss(params, *batch)
            loss.backward()
            optimizer.step()
        return loss.detach()

    return Implementation(run_loop, _synchronize_device)
