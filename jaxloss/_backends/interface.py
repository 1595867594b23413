"""The interface between row ops, which know no platform, and backends, which know no loss."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from jax import Array

from jaxloss._backends.class_axis import ClassAxis
from jaxloss._backends.tiles import SoftmaxInput
from jaxloss._backends.tuning import GpuSpec
from jaxloss._jax.platforms import Platform
from jaxloss._numerics.norms import ScaledNorm
from jaxloss._numerics.softmax_stats import SoftmaxStats

type Outputs = dict[str, Array]
"""One float a row, with a class axis of size 1. One is named "loss". Only "predictions" holds integers."""
type Cotangents = dict[str, Any]
"""A factor on each row of some of the outputs. An op gets 1.0 where its caller passes None."""
type Gradients = tuple[Any, ...]
"""An array for each input that needs a gradient, and None for each other."""
type Implementation = Literal["auto", "xla", "mosaic"]


class RowData(NamedTuple):
    """The arguments other than the logits. Each array has their rank, and broadcasts against them."""

    data: dict[str, Array]
    mask: Array | None


class RowCall(NamedTuple):
    """A request for `outputs`, and for the gradient of Σ cotangent · output, which is 0 in a masked row."""

    class_axis: ClassAxis
    logits: tuple[Array, ...]
    data: dict[str, Array]
    mask: Array | None
    outputs: tuple[str, ...]
    cotangents: Cotangents
    needs_grad: tuple[bool, ...]
    gradient_dtype: Any = None
    """What the first gradient is rounded to next, if not its logits' dtype. A backend may do that itself."""


class RowState(NamedTuple):
    """What a backend has computed so far. Its arrays have one value a row, or are one row's scalars."""

    stats: tuple[SoftmaxStats, ...]
    """For each input."""
    data: dict[str, Array]
    sums: dict[str, Array]
    """Of the terms of the earlier passes."""
    needs_grad: tuple[bool, ...]
    gradient_term: Array | None = None
    """The term named "gradient", if the backend has materialized it. The first input's gradient may then
    read no other input."""


@dataclass(frozen=True, eq=False)
class RowOp:
    """A map from rows of logits and per-row data to per-row outputs.

    A softmax op is the three pure functions below, which run on XLA arrays and on Mosaic tiles alike. Its
    `SoftmaxStats` include `data["targets"]`, and the sums for smoothing if there is `data["smoothing"]`.
    """

    name: str
    """Its key in the tuning tables."""
    reference: Callable[..., Outputs]
    """`reference(class_axis, *logits, **data)`, in plain JAX and float32 or wider. It defines the outputs."""
    compute_outputs: Callable[[RowState], Outputs] | None = None
    create_gradient: Callable[[RowState, Cotangents], Callable[..., Sequence[Any]]] | None = None
    """Returns a function from a `Tile` of each input to the gradient for each one's transformed logits."""
    compute_terms: tuple[Callable[..., dict[str, Array]], ...] = ()
    """One function of `(state, *tiles)` for each pass after the statistics. It returns terms to sum."""
    evaluate: Callable[["Backend", RowCall], tuple[Outputs, Gradients]] | None = None
    """For any other op: its own sequence of the backend's reductions. It need not be differentiable."""
    outputs: tuple[str, ...] = ("loss",)
    """What those functions cover. Any other output comes from `delegate`, or else from the reference."""
    delegate: "RowOp | None" = None
    uses_targets: bool = True
    uses_entropy: bool = False
    has_gradient_proportional_to_exp: bool = False
    """Whether, except at the label and without smoothing, a row's gradient is `Tile.exp` times one factor."""
    materializes_gradient: bool = False
    """Whether it writes its gradient to memory, so that scaling it afterwards would take a pass."""
    runs_user_code: bool = False
    """Such code may have effects, and may not compile in a kernel."""

    @property
    def is_reference_only(self) -> bool:
        return self.evaluate is None and self.compute_outputs is None


class MatmulSpec(NamedTuple):
    """The static properties of the first layer of a linear loss."""

    feature_count: int
    kernel_dtype: np.dtype
    has_default_precision: bool = True
    """Whether float32 operands may be rounded to TF32."""
    is_single_shard: bool = True
    """Whether the sizes are static, and XLA does not partition the operands any further."""


class CallSpec(NamedTuple):
    """The static properties of a call that decide its backend."""

    shape: tuple[int, ...]
    """Of the logits."""
    dtype: np.dtype
    """Of the logits, or of a linear loss's hidden states."""
    compute_dtype: np.dtype
    axis: int
    """Of the classes, counted from the end."""
    options: frozenset[str]
    """The keys of the row data, where "labels" or "distributions" replaces "targets"."""
    is_linear: bool
    is_local: bool
    """Whether the arrays are whole on one device, with static sizes."""
    has_split_classes: bool
    is_materialized: bool
    """False if XLA would fuse the producer of an input of the logits' size, such as a slice, but must run it
    for a kernel."""
    gpu: GpuSpec
    platform: Platform = "cuda"
    matmul: MatmulSpec | None = None
    """For a linear loss."""
    outputs: tuple[str, ...] = ("loss",)


class Selectable:
    """What `select_backend` needs of a backend."""

    is_kernel = False
    """A kernel runs on each device's shard, and writes the gradient to memory."""
    needs_cotangents = False
    """Whether it gives a gradient only once each row's cotangent is known, and so may run twice."""

    def implements_op(self, op: RowOp) -> bool:
        """Whether it can run any call of this op."""
        return True

    def find_unsupported_reason(self, op: RowOp, call_spec: CallSpec) -> str | None:
        """Why it cannot run this call, or None if it can."""
        return None

    def list_configs(self, op: RowOp, call_spec: CallSpec) -> list[dict[str, Any]]:
        """The distinct block sizes that `tune` tries for a call that it can run, the most promising first."""
        return [{}]


class Backend(Selectable, ABC):
    """The reductions over rows of logits for one platform. None of them need be differentiable."""

    def call_on_rows[Result](self, evaluate: Callable[..., Result], axis: int, *args: Any) -> Result:
        """`evaluate(*args)`, around which a backend may change the layout of the rows."""
        return evaluate(*args)

    @abstractmethod
    def evaluate_softmax(self, op: RowOp, call: RowCall) -> tuple[Outputs, Gradients]:
        """Run a softmax op: `compute_stats`, and then `evaluate_from_stats`, or the two fused."""

    @abstractmethod
    def compute_stats(self, softmax_input: SoftmaxInput) -> SoftmaxStats: ...

    @abstractmethod
    def evaluate_from_stats(
        self, op: RowOp, call: RowCall, inputs: Sequence[SoftmaxInput], stats: Sequence[SoftmaxStats]
    ) -> tuple[Outputs, Gradients]: ...

    @abstractmethod
    def compute_norm(
        self, call: RowCall, get_vectors: Callable[..., Array], arrays: tuple[Array, ...]
    ) -> ScaledNorm:
        """Of each row of `get_vectors(*arrays)`."""

    @abstractmethod
    def find_max_ties(self, class_axis: ClassAxis, values: Array) -> tuple[Array, Array, Array | None]:
        """Each row's maximum, the number of elements that equal it and, if materialized, their 0/1 mask."""
