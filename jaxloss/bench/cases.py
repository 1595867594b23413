"""A benchmark case: its inputs, and the JAX programs that are timed on them."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxloss.bench.inputs import InputConfig, Inputs, LinearOperands, materialize_logits
from jaxloss.bench.losses import LOSS_SPECS, LossSpec

type LossFunction = Callable[[Any, Any, Array | None], Array]
"""Maps the fields of `Inputs` to a scalar loss."""


@dataclass(frozen=True)
class Case:
    loss_specs: ClassVar[Mapping[str, LossSpec]] = LOSS_SPECS
    call_modes: ClassVar[tuple[str, ...]] = ("jit", "eager")

    loss: str
    shape: tuple[int, ...]  # of the predictions or logits
    dtype: str = "float32"
    gradient: bool = True
    call: str = "jit"
    _: KW_ONLY
    masked: float = 0.0  # the fraction of losses that `where` excludes
    features: int = 0  # the hidden size of a fused linear loss

    def __post_init__(self) -> None:
        if self.loss not in self.loss_specs:
            raise ValueError(f"no benchmark for loss={self.loss!r}; available: {', '.join(self.loss_specs)}")
        if self.call not in self.call_modes:
            raise ValueError(f"call must be one of {self.call_modes}, got {self.call!r}")

    def __str__(self) -> str:
        tags = self._get_tags() | {f"{self.masked:.0%} masked": self.masked}
        return " ".join([self.loss, "×".join(map(str, self.shape)), *filter(tags.get, tags)])

    def _get_tags(self) -> dict[str, Any]:
        return {
            f"H={self.features}": self.features,
            self.dtype: self.dtype != "float32",
            "value": not self.gradient,
            self.call: self.call != "jit",
        }

    @property
    def spec(self) -> LossSpec:
        return self.loss_specs[self.loss]

    @property
    def input_config(self) -> InputConfig:
        return InputConfig(self.shape, self.dtype, self.features)

    @property
    def loss_shape(self) -> tuple[int, ...]:
        return self.input_config.batch_shape if self.spec.has_class_axis else self.shape

    def create_inputs(self) -> Inputs:
        rng = np.random.default_rng(0)
        primals, constants = self._sample_arguments(rng)
        mask = jnp.asarray(rng.random(self.loss_shape) >= self.masked) if self.masked else None
        return Inputs(jax.tree.map(lambda array: array.astype(self.dtype), primals), constants, mask)

    def _sample_arguments(self, rng: np.random.Generator) -> tuple[Any, Any]:
        config = self.input_config
        return self.spec.sample_primals(rng, config), self.spec.sample_constants(rng, config)

    def build_jaxloss_function(self, **keywords: Any) -> LossFunction:
        function = partial(self.spec.function, **keywords)
        return lambda primals, constants, mask: function(
            *jax.tree.leaves((primals, constants)), **({} if mask is None else {"where": mask})
        )

    def build_optax_functions(self, upcast: bool = True) -> dict[str, LossFunction]:
        """Return a function for each formulation. `upcast` converts half precision to float32 first."""
        reduce = getattr(jnp, self.spec.reduction)

        def compute_loss(formulation: Callable, primals: Any, constants: Any, mask: Array | None) -> Array:
            arrays = materialize_logits((primals, constants))
            return reduce(formulation(*(map(_upcast_half, arrays) if upcast else arrays)), where=mask)

        return {name: partial(compute_loss, function) for name, function in self.spec.formulations.items()}

    def build_objective(self, function: LossFunction) -> LossFunction:
        """Return the function to differentiate. Subclasses wrap `function` in a transform or a model."""
        return function

    def build_program(self, function: LossFunction) -> Callable[..., tuple]:
        """Return the function to time, whose outputs are the loss and, if requested, its gradient."""
        objective = self.build_objective(function)
        return jax.value_and_grad(objective) if self.gradient else lambda *inputs: (objective(*inputs),)

    def run_roofline(self, primals: Any, constants: Any, mask: Array | None) -> Any:
        """Do only the mandatory work: the matmuls of a fused linear loss, or else the memory traffic."""
        if self.features:
            hidden, kernel = self._drop_masked_rows(primals)
            logits = hidden @ kernel
            return (logits, logits @ kernel.T, hidden.T @ logits) if self.gradient else (logits,)
        arrays = [array for array in jax.tree.leaves((primals, constants)) if array.shape == self.shape]
        return jnp.asarray(sum(arrays, 1), self.dtype) if self.gradient else [array.max() for array in arrays]

    def _drop_masked_rows(self, operands: LinearOperands) -> LinearOperands:
        return operands._replace(hidden=operands.hidden[: round(self.shape[0] * (1 - self.masked))])


def _upcast_half(array: Array) -> Array:
    return array.astype(jnp.float32) if array.dtype in (jnp.bfloat16, jnp.float16) else array


_softmax_case = partial(Case, "softmax_cross_entropy")
QUICK_SUITE = (
    _softmax_case((32, 10), call="eager", gradient=False),
    _softmax_case((4096, 1000)),
    _softmax_case((256, 32000), "bfloat16"),
    Case("sigmoid_cross_entropy", (2048, 1024)),
    Case("mse", (2048, 1024)),
)
STANDARD_SUITE = (
    *map(
        _softmax_case, [(65536, 10), (16384, 100), (4096, 1000), (2048, 8192), (2048, 32000), (512, 128000)]
    ),
    *(_softmax_case(shape, "bfloat16") for shape in [(2048, 32000), (1024, 50257), (512, 128000)]),
    Case("sigmoid_cross_entropy", (4096, 4096)),
    Case("mse", (4096, 4096)),
    _softmax_case((32, 10), call="eager", gradient=False),
    _softmax_case((32, 10), call="eager"),
    Case("linear_cross_entropy", (4096, 32000), features=128),
)
