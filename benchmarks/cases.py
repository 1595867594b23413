"""Benchmark cases for every loss, with options, soft targets and the "vmap" and "step" call modes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import jax
from jax import Array
from numpy.random import Generator

from benchmarks.losses.registry import LOSS_SPECS
from benchmarks.losses.spec import ExtendedLossSpec
from jaxloss.bench.cases import Case, LossFunction
from jaxloss.bench.inputs import (
    InputConfig,
    LinearOperands,
    is_linear_operands,
    sample_distributions,
    sample_normal,
)

STEP_LEARNING_RATE = 0.01
JAXLOSS_NO_DONATION = "jaxloss, no donation"
"""The name of the implementation that allocates a new output buffer on every call."""


@dataclass(frozen=True, kw_only=True)
class ExtendedCase(Case):
    """With `call="step"`, the case is one SGD step of a two-layer network that ends in the loss.

    Its primals are then the two weight matrices, and its constants are `(examples, targets)`.
    """

    loss_specs: ClassVar[Mapping[str, ExtendedLossSpec]] = LOSS_SPECS
    call_modes: ClassVar[tuple[str, ...]] = (*Case.call_modes, "vmap", "step")

    soft: bool = False
    """Whether the targets are distributions."""
    options: bool = False
    """Whether to pass the `options` of the loss's spec."""
    axis: int = -1

    def _get_tags(self) -> dict[str, Any]:
        tags = {"soft": self.soft, "options": self.options, f"axis={self.axis}": self.axis != -1}
        return super()._get_tags() | tags

    @property
    def keywords(self) -> dict[str, Any]:
        """The keyword arguments of the loss, which every baseline receives too."""
        options = self.loss_specs[self.loss].options
        if self.options and not options:
            raise ValueError(f"options=True, but the spec of {self.loss!r} has no options")
        keywords: dict[str, Any] = {} if self.axis == -1 else {"axis": self.axis}
        return keywords | (options if self.options else {})

    @property
    def spec(self) -> ExtendedLossSpec:
        """The registered spec, specialized for this case's targets, call mode and keywords."""
        spec = self.loss_specs[self.loss]
        if self.soft:
            formulations = spec.soft_formulations or spec.formulations
            spec = replace(spec, sample_constants=sample_distributions, formulations=formulations)
        if self.call == "step":
            # The ReLU has no unique gradient at 0, and all rows share the weights.
            spec = replace(spec, has_continuous_gradient=False, has_independent_rows=False)
        return replace(
            spec,
            function=partial(spec.function, **self.keywords),
            formulations={
                name: partial(function, **self.keywords) for name, function in spec.formulations.items()
            },
        )

    @property
    def input_config(self) -> InputConfig:
        return super().input_config._replace(class_axis=self.axis)

    def _sample_arguments(self, rng: Generator) -> tuple[Any, Any]:
        if self.call != "step":
            return super()._sample_arguments(rng)
        examples = sample_normal(rng, *self.shape[:-1], self.features, scale=1).astype(self.dtype)
        widths = self.features, self.shape[-1]
        layers = tuple(
            sample_normal(rng, self.features, width, scale=self.features**-0.5) for width in widths
        )
        return layers, (examples, self.spec.sample_constants(rng, self.input_config))

    def build_objective(
        self,
        function: LossFunction,
        relu: Callable[[Any], Any] = jax.nn.relu,
        stop_gradient: Callable[[Any], Any] = jax.lax.stop_gradient,
    ) -> LossFunction:
        """`relu` and `stop_gradient` are parameters so that PyTorch can run the same objective."""
        is_step, is_fused_linear = self.call == "step", self.spec.is_fused_linear
        has_frozen_kernel = self.spec.has_frozen_kernel
        if self.call == "vmap":
            return lambda *inputs: jax.vmap(function)(*inputs).mean()

        def compute_objective(primals: Any, constants: Any, mask: Array | None) -> Array:
            if is_step:
                examples, constants = constants
                hidden = relu(examples @ primals[0])
                primals = LinearOperands(hidden, primals[1]) if is_fused_linear else hidden @ primals[1]
            if has_frozen_kernel:
                primals = LinearOperands(primals.hidden, stop_gradient(primals.kernel))
            return function(primals, constants, mask)

        return compute_objective

    def build_program(self, function: LossFunction) -> Callable[..., tuple]:
        """A step also returns the updated weights."""
        program = super().build_program(function)
        if self.call != "step" or not self.gradient:
            return program

        def run_step(layers: Any, *inputs: Any) -> tuple:
            loss, gradients = program(layers, *inputs)
            updated = jax.tree.map(
                lambda layer, gradient: layer - STEP_LEARNING_RATE * gradient, layers, gradients
            )
            return loss, gradients, updated

        return run_step

    def run_roofline(self, primals: Any, constants: Any, mask: Array | None) -> Any:
        """Add a teacher's forward matmul, and omit the gradient of a frozen kernel."""
        outputs = super().run_roofline(primals, constants, mask)
        if not self.features:
            return outputs
        teachers = filter(is_linear_operands, jax.tree.leaves(constants, is_leaf=is_linear_operands))
        teacher_logits = [hidden @ kernel for hidden, kernel in map(self._drop_masked_rows, teachers)]
        return *(outputs[:2] if self.spec.has_frozen_kernel else outputs), *teacher_logits
