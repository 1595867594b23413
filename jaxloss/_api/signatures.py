"""Inspect the signature of a loss, and build the error for a call that does not match it."""

import difflib
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Annotated, Any, Literal, TypeAliasType, get_args, get_origin, get_type_hints

from jaxloss._api.inputs import convert_to_array
from jaxloss._api.options import (
    FLAG,
    Converter,
    Default,
    FunctionConverter,
    Inline,
    Range,
    Static,
    create_choice,
)

_FOREIGN_KEYWORD_HINTS = {
    "ignore_index": "Mask the label instead, as in where=labels != -100.",
    "mask": "Use where, which is true for the losses to include.",
    "weight": "Use weights for each example, or class_weights for each class.",
    "sample_weight": "Use weights.",
    "dim": "Use axis.",
    "from_logits": "The losses of logits are softmax_cross_entropy and sigmoid_cross_entropy.",
}
_POSITION_BY_KEYWORD = {"logits": 0, "predictions": 0, "input": 0, "labels": 1, "targets": 1, "target": 1}


def get_public_signature(function: Callable[..., Any]) -> inspect.Signature:
    """Return the signature of `function`, with `**keywords: Unpack[...]` expanded into parameters."""
    signature = inspect.signature(function)
    return signature.replace(parameters=list(_expand_parameters(signature.parameters.values())))


def _expand_parameters(parameters: Iterable[inspect.Parameter]) -> Iterator[inspect.Parameter]:
    for parameter in parameters:
        if parameter.kind is not parameter.VAR_KEYWORD:
            yield parameter.replace(annotation=_resolve_aliases(parameter.annotation))
            continue
        for name, hint in get_type_hints(get_args(parameter.annotation)[0], include_extras=True).items():
            hint = _resolve_aliases(hint)
            default = next((item.value for item in _get_metadata(hint) if isinstance(item, Default)), None)
            yield inspect.Parameter(name, parameter.KEYWORD_ONLY, default=default, annotation=hint)


def _resolve_aliases(hint: Any) -> Any:
    """Resolve the type aliases in `hint`, so that all its metadata is in one `Annotated`."""
    if isinstance(hint, TypeAliasType):
        return _resolve_aliases(hint.__value__)
    return (
        Annotated[_resolve_aliases(get_args(hint)[0]), *_get_metadata(hint)] if _get_metadata(hint) else hint
    )


def _get_metadata(hint: Any) -> tuple:
    return get_args(hint)[1:] if get_origin(hint) is Annotated else ()


def get_inline_conditions(signature: inspect.Signature) -> dict[str, Callable[[Any], bool]]:
    metadata = (
        (name, item)
        for name, parameter in signature.parameters.items()
        for item in _get_metadata(parameter.annotation)
    )
    return {name: item.predicate for name, item in metadata if isinstance(item, Inline)}


def get_converter(hint: Any) -> Callable[[Any, str], Any]:
    """Return the function that validates and converts an argument. A `Literal` or a `bool` is static."""
    for item in _get_metadata(hint):
        if isinstance(item, Range | Static | Converter | FunctionConverter):
            return item
    base_type = get_args(hint)[0] if _get_metadata(hint) else hint
    if get_origin(base_type) is Literal:
        return create_choice(*get_args(base_type))
    return FLAG if base_type is bool else convert_to_array


def create_call_error(
    name: str, signature: inspect.Signature, args: tuple, kwargs: dict[str, Any]
) -> TypeError:
    """Create the error for a call that `signature` cannot bind."""
    parameter_names = [
        key
        for key, parameter in signature.parameters.items()
        if parameter.kind is not parameter.VAR_POSITIONAL
    ]
    for keyword in sorted(kwargs.keys() - set(parameter_names)):
        suggestions = [
            f"Did you mean {match}?" for match in difflib.get_close_matches(keyword, parameter_names, 1)
        ]
        if keyword in _POSITION_BY_KEYWORD:
            target_name = next(
                (key for key in parameter_names if key in ("labels", "targets")), parameter_names[1]
            )
            expected_name = target_name if _POSITION_BY_KEYWORD[keyword] else parameter_names[0]
            suggestions = [f"That argument is named {expected_name}."]
        advice = _FOREIGN_KEYWORD_HINTS.get(keyword) or "".join(suggestions)
        return TypeError(
            f"{name} has no keyword {keyword}. {advice} It takes {', '.join(parameter_names)}.".replace(
                "  ", " "
            )
        )
    for keyword, parameter in signature.parameters.items():
        if (
            parameter.kind is parameter.KEYWORD_ONLY
            and parameter.default is parameter.empty
            and keyword not in kwargs
        ):
            return TypeError(f"{name} needs {keyword}, as a keyword.")
    positional_names = [
        key for key in parameter_names if signature.parameters[key].kind is not inspect.Parameter.KEYWORD_ONLY
    ]
    return TypeError(
        f"{name} takes {', '.join(positional_names)}, once each, and all other arguments by keyword, "
        f"but got {len(args)} positional arguments and the keywords {list(kwargs)}."
    )
