"""Descriptions of the parameters that several losses share."""

import inspect
import re
import textwrap
from collections.abc import Iterable

SHARED_DESCRIPTIONS = {
    "where": (
        "Boolean or 0/1 mask: a scalar, or an array with the rank of the unreduced loss, in which an axis of "
        "size 1 broadcasts. Where it is false, the inputs may contain any value, and contribute 0 to the "
        "loss and to every gradient."
    ),
    "weights": (
        "Finite, non-negative weight of each loss, with the same shape rules as `where`. A weight of 0 is "
        "not a mask: its inputs must still be valid."
    ),
    "reduction": (
        '"mean" divides the weighted sum by the total weight, and is 0 if that is 0; "sum" returns the '
        'weighted sum; "none" returns each weighted loss.'
    ),
    "axis": "The class axis.",
    "temperature": (
        "Positive divisor of the logits, applied after any soft cap, and to both sides of a divergence. The "
        "loss is not multiplied by its square."
    ),
    "class_axis_name": (
        "Inside `jax.shard_map`, the mesh axis, or tuple of axes, over which the classes are sharded."
    ),
    "chunk_size": "Number of tokens in a chunk. By default it is derived from the shapes and the platform.",
    "precision": "Precision of the matmuls, as for `jax.numpy.dot`. None selects JAX's default.",
    "bias": "Bias of shape [V], added to the logits. A value of -inf masks its class.",
    "softcap": "If not None, logits x become softcap · tanh(x / softcap). A logit of -inf stays -inf.",
    "target_bias": "Like `bias`, for the target logits.",
    "target_softcap": "Like `softcap`, for the target logits.",
    "implementation": (
        '"auto" selects a GPU kernel where the tuning table lists one, and otherwise XLA; "xla" never '
        'selects a kernel; "mosaic" selects a Mosaic GPU kernel or raises.'
    ),
    "label_smoothing": (
        "ε in [0, 1]. The target t becomes (1 - ε) · t, plus ε divided evenly among the unmasked classes, or "
        "between the two outcomes of a binary loss."
    ),
    "class_weights": (
        "Finite, non-negative weight of each class, of shape [V]. An example has the weight "
        "Σ target · class_weights, computed before label smoothing, which also counts in the mean's divisor."
    ),
    "label_probabilities": (
        "Probabilities of shape [..., k] that sum to 1. The targets are then k labels per row with these "
        "probabilities, as for mixup or a top-k teacher. A label may repeat."
    ),
    "z_loss": "Non-negative coefficient of logsumexp(logits)², which is added to each loss.",
    "pos_weight": (
        "Finite, non-negative weight of the positive term: a scalar, or an array that broadcasts against the "
        "targets, such as one weight per class. None means 1."
    ),
    "return_aux": "Whether to return `(loss, aux)`, where `aux` is an `Aux` of per-row statistics.",
}

_ARGS_SECTION = re.compile(r"^Args:(?:\n+ +\S.*)*", re.MULTILINE)
_ENTRY_NAME = re.compile(r"^    \*?(\w+):", re.MULTILINE)
_LINE_WIDTH = 100


def add_shared_arguments(docstring: str | None, parameter_names: Iterable[str]) -> str | None:
    """Append to the `Args:` section the shared description of each parameter that it does not describe.

    A docstring without that section is returned unchanged, as is None, which `python -OO` produces.
    """
    text = inspect.cleandoc(docstring or "")
    if not (section := _ARGS_SECTION.search(text)):
        return docstring
    described_names = _ENTRY_NAME.findall(section[0])
    entries = [
        _format_entry(name)
        for name in parameter_names
        if name in SHARED_DESCRIPTIONS and name not in described_names
    ]
    return "\n".join([text[: section.end()], *entries]) + text[section.end() :]


def _format_entry(name: str) -> str:
    entry = f"{name}: {SHARED_DESCRIPTIONS[name]}"
    return textwrap.fill(
        entry, _LINE_WIDTH, initial_indent=" " * 4, subsequent_indent=" " * 8, break_on_hyphens=False
    )
