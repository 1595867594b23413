"""Turn a formula into a public loss: convert its arguments, compile it, and report failed checks."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import Tracer

from jaxloss._api import checks, signatures
from jaxloss._api.checks import InvalidValueError, register_check
from jaxloss._api.docstrings import add_shared_arguments
from jaxloss._api.inputs import convert_to_array
from jaxloss._api.options import FunctionConverter, Range, Static
from jaxloss._jax import compat
from jaxloss._numerics.dtypes import convert_to_float, get_compute_dtype
from jaxloss._numerics.limits import set_nan_unless


def compile_loss[Function: Callable[..., Any]](formula: Function) -> Function:
    """Compile `formula`, which receives JAX arrays and every keyword, with defaults filled in."""
    signature, loss_name = signatures.get_public_signature(formula), formula.__name__
    parameters = signature.parameters
    converters = {
        name: signatures.get_converter(parameter.annotation) for name, parameter in parameters.items()
    }
    positional_names = tuple(
        name for name, parameter in parameters.items() if parameter.kind is parameter.POSITIONAL_OR_KEYWORD
    )
    variadic_name = next(
        (name for name, parameter in parameters.items() if parameter.kind is parameter.VAR_POSITIONAL), ""
    )
    keyword_names = parameters.keys() - {variadic_name}
    function_converters = {
        name: converter for name, converter in converters.items() if isinstance(converter, FunctionConverter)
    }
    static_names = tuple(name for name, converter in converters.items() if isinstance(converter, Static))
    inline_conditions = signatures.get_inline_conditions(signature).items()
    required_names = {name for name in keyword_names if parameters[name].default is signature.empty}
    nullable_names = parameters.keys() - required_names - set(static_names)
    defaults: dict[str, Any] = {
        name: None if parameter.default is None else converters[name](parameter.default, name)
        for name, parameter in parameters.items()
        if parameter.default is not parameter.empty
    }

    def convert_arguments(args: tuple, kwargs: dict[str, Any]) -> tuple[list, dict[str, Any]]:
        args, variadic_args = (
            (args[: len(positional_names)], args[len(positional_names) :]) if variadic_name else (args, ())
        )
        if kwargs or not len(args) == len(positional_names) >= len(required_names):
            names = {*positional_names[: len(args)], *kwargs}
            if len(names) != len(args) + len(kwargs) or not required_names <= names <= keyword_names:
                raise signatures.create_call_error(loss_name, signature, args, kwargs)
            provided = (
                (name, value)
                for name, value in kwargs.items()
                if value is not None or name not in nullable_names
            )
            kwargs = {name: converters[name](value, name) for name, value in provided}
        arrays = [converters[name](value, name) for name, value in zip(positional_names, args, strict=False)]
        if variadic_name:
            kwargs[variadic_name] = [convert_to_array(value, variadic_name) for value in variadic_args]
        if not function_converters:
            return arrays, kwargs
        arguments = dict(zip(positional_names, arrays, strict=False), **kwargs)
        return [], arguments | {
            name: converter.convert(arguments[name], arguments)
            for name, converter in function_converters.items()
        }

    def apply_formula(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        provided = dict(zip(positional_names, args, strict=False), **kwargs)
        arguments, option_nans = defaults | provided, []
        for name, value in arguments.items():
            if name not in static_names:
                arguments[name] = value = _convert_real_arrays(name, value)
            if isinstance(valid_range := converters[name], Range) and provided.get(name) is not None:
                is_valid = _check_range(valid_range, name, value)
                arguments[name] = set_nan_unless(is_valid, convert_to_float(value, get_compute_dtype()))
                option_nans.append(jnp.where(is_valid, 0.0, jnp.nan))
        positional_values = [*map(arguments.pop, positional_names), *arguments.pop(variadic_name, ())]
        # The NaN of an invalid option reaches the gradient through the formula, but may not reach the value,
        # so it is added here.
        (result, *aux_leaves), treedef = jax.tree.flatten(formula(*positional_values, **arguments))
        return jax.tree.unflatten(treedef, [sum(option_nans, result), *aux_leaves])

    def evaluate_loss(*args: Any, **kwargs: Any) -> tuple[Any, Array | None]:
        with checks.collect_checks(is_diagnosing=False) as collector:
            result = apply_formula(args, kwargs)
        return result, jnp.isnan(jax.tree.leaves(result)[0]).any() if collector.has_checks else None

    def evaluate_checks(*args: Any, **kwargs: Any) -> list[dict[str, tuple[Array, Array]]]:
        with checks.collect_checks(is_diagnosing=True) as collector:
            apply_formula(args, kwargs)
        return [{check.message: check.find_invalid_value()} for check in collector.checks]

    evaluate_loss.__name__ = loss_name
    jitted_loss, jitted_checks = (
        jax.jit(function, static_argnames=static_names) for function in (evaluate_loss, evaluate_checks)
    )

    @functools.wraps(formula)
    def call_loss(*args: Any, **kwargs: Any) -> Any:
        if jax.config.jax_disable_jit:
            # In op-by-op mode, debug_nans would stop at the NaN constant that every check contains.
            with jax.disable_jit(False):
                return call_loss(*args, **kwargs)
        arrays, kwargs = convert_arguments(args, kwargs)
        if checks.get_collector():
            # The calling loss reports the failed checks.
            return apply_formula(arrays, kwargs)
        may_inline = any(predicate(kwargs.get(name, defaults[name])) for name, predicate in inline_conditions)
        if may_inline and compat.is_under_jit():
            return apply_formula(arrays, kwargs)
        result, is_nan = jitted_loss(*arrays, **kwargs)
        if is_nan is not None and not isinstance(is_nan, Tracer) and is_nan:
            for check_result in jitted_checks(*arrays, **kwargs):
                ((message, (has_failed, value)),) = check_result.items()
                if has_failed:
                    raise InvalidValueError(f"{loss_name}: {message.format(f'{value.item():g}')}")
        return result

    call_loss.__doc__ = add_shared_arguments(formula.__doc__, parameters)
    call_loss.__signature__ = signature  # type: ignore[attr-defined]
    return cast(Function, call_loss)


def _convert_real_arrays(name: str, value: Any) -> Any:
    if any(map(jnp.iscomplexobj, jax.tree.leaves(value))):
        raise TypeError(f"{name} must be real, but is complex. Take its .real or its abs().")
    return jax.tree.map(jnp.asarray, value)


def _check_range(valid_range: Range, name: str, option: Array) -> Array:
    if valid_range.is_scalar and option.ndim:
        raise ValueError(f"{name} must be a scalar, but has shape {option.shape}.")
    values = option.astype(float)
    return register_check(valid_range.predicate(values), values, valid_range.format_message(name)).all()
