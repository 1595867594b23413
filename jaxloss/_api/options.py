"""Parameter annotations that declare a shape, a valid range, a static option or a converter."""

import numbers
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, TypedDict

import jax
import numpy as np
from jax import lax

from jaxloss._api.checks import InvalidValueError
from jaxloss._api.inputs import Data, abbreviate_value, convert_exactly, convert_kernel, convert_to_array
from jaxloss._backends import interface
from jaxloss._ops.selection import may_select_kernel


@dataclass(frozen=True, repr=False)
class Range:
    """A numeric option. It may be traced, so that a schedule compiles once. An invalid constant raises."""

    predicate: Callable[[Any], Any]
    expected: str
    is_scalar: bool = True
    disabled_value: float | None = None
    """A constant that is passed to the loss as None, so that the option adds no computation."""

    def __repr__(self) -> str:
        return repr(self.expected)

    def format_message(self, name: str) -> str:
        return f"{name} must be {self.expected}, but {'is' if self.is_scalar else 'holds'} {{}}."

    def __call__(self, value: Any, name: str) -> Any:
        if isinstance(value, int | float) and self.predicate(value):
            return None if value == self.disabled_value else float(value)
        array = convert_to_array(value, name)
        is_concrete = not isinstance(array, jax.core.Tracer) and getattr(array, "is_fully_addressable", True)
        if is_concrete and not np.iscomplexobj(array):
            values = np.asarray(array, float)
            if (invalid_values := values[~self.predicate(values)]).size:
                raise InvalidValueError(self.format_message(name).format(f"{invalid_values[0]:g}"))
        return array


@dataclass(frozen=True, repr=False)
class Static:
    """A static option: each distinct value compiles a separate program."""

    predicate: Callable[[Any], bool]
    expected: str

    def __repr__(self) -> str:
        return repr(f"static: {self.expected}")

    def __call__(self, value: Any, name: str) -> Any:
        if isinstance(value, jax.core.Tracer):
            raise TypeError(f"{name} is a static option, so it cannot be traced. List it in static_argnames.")
        if not self.predicate(value):
            raise ValueError(
                f"{name} is {abbreviate_value(repr(value))}, but {name} must be {self.expected}."
            )
        return value.item() if isinstance(value, np.generic) else value


@dataclass(frozen=True)
class Converter:
    """Converts an argument to arrays, in place of `convert_to_array`."""

    convert: Callable[[Any, str], Any]

    def __call__(self, value: Any, name: str) -> Any:
        return self.convert(value, name)


@dataclass(frozen=True)
class FunctionConverter:
    """Converts a function argument to a pytree that `jit` accepts, given all the arguments by name."""

    convert: Callable[[Any, dict[str, Any]], Any]

    def __call__(self, value: Any, name: str) -> Any:
        return value


@dataclass(frozen=True)
class Default:
    """The default of a keyword in a `TypedDict`, if not None."""

    value: Any


@dataclass(frozen=True)
class Inline:
    """If `predicate(value)` is true, inline the loss into the caller's `jit` to expose its cotangent."""

    predicate: Callable[[Any], bool] = lambda value: value is not None


def create_choice(*choices: str) -> Static:
    *leading, last = (f'"{choice}"' for choice in choices)
    return Static(
        lambda value: isinstance(value, str) and value in choices, f"{', '.join(leading)} or {last}"
    )


def is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _is_finite_non_negative(value: Any) -> Any:
    return (value >= 0) & (value < np.inf)


def _is_axis_name(value: Any) -> bool:
    return value is None or all(
        isinstance(name, str) for name in (value if isinstance(value, tuple) else [value])
    )


FLAG = Static(lambda value: value in (False, True), "True or False")
NON_NEGATIVE_ARRAY = Range(_is_finite_non_negative, "finite and not negative", is_scalar=False)
FRACTION = Range(lambda value: (value >= 0) & (value <= 1), "between 0 and 1")
FINITE_POSITIVE = Range(lambda value: (value > 0) & (value < np.inf), "finite and positive")

type Positive = Annotated[Data, Range(lambda value: value > 0, "positive")]
type NonNegative = Annotated[Data, Range(_is_finite_non_negative, "finite and not negative")]
type Penalty = Annotated[Data, Range(_is_finite_non_negative, "finite and not negative", disabled_value=0)]
type Smoothing = Annotated[Data, replace(FRACTION, disabled_value=0)]
type Softcap = Annotated[
    Data | None, replace(FINITE_POSITIVE, expected="finite and positive, or None for no cap")
]
type Temperature = Annotated[Data, replace(FINITE_POSITIVE, disabled_value=1)]
type FocalGamma = Annotated[Data, Range(_is_finite_non_negative, "finite and not negative", disabled_value=2)]
type ClassWeights = Annotated[Data | None, "classes", NON_NEGATIVE_ARRAY]
type Axis = Annotated[int, Static(is_integer, "one integer. Reshape classes that span several axes into one")]
type AxisName = Annotated[
    str | tuple[str, ...] | None, Static(_is_axis_name, "the name of a mesh axis, a tuple of them, or None")
]
type Values = Annotated[Data, "...", Converter(convert_exactly)]
type Logits = Annotated[Data, "... classes"]
type Labels = Annotated[Data, "..."]
type Hidden = Annotated[Data, "... features"]
type Bias = Annotated[Data | None, "classes"]
type Kernel = Annotated[Data, "features classes", Converter(convert_kernel)]
type Precision = Annotated[
    lax.PrecisionLike,
    Static(lambda value: not isinstance(value, list | numbers.Number), "as for jax.numpy.dot"),
]
type Reduction = Literal["mean", "sum", "none"]
type Implementation = Annotated[interface.Implementation, Inline(may_select_kernel)]


class MaskKeywords(TypedDict, total=False):
    where: Annotated[Data | None, "..."]
    weights: Annotated[Data | None, "..."]


class Keywords(MaskKeywords, total=False):
    """The keywords of every loss. The shape "..." is that of the unreduced loss."""

    reduction: Annotated[Reduction, Default("mean")]


class ChunkKeywords(Keywords, total=False):
    """The keywords of every fused linear loss."""

    chunk_size: Annotated[
        int | None,
        Static(lambda size: size is None or (is_integer(size) and size > 0), "a positive integer or None"),
    ]
    precision: Precision


class SoftmaxKeywords(Keywords, total=False):
    """The keywords of every loss of a softmax."""

    temperature: Annotated[Temperature, Default(1.0)]
    class_axis_name: AxisName
    implementation: Annotated[Implementation, Default("auto")]


class LogitKeywords(SoftmaxKeywords, total=False):
    axis: Annotated[Axis, Default(-1)]


class LinearKeywords(SoftmaxKeywords, ChunkKeywords, total=False):
    bias: Bias
    softcap: Softcap
