"""Evaluate each row of the migration guide's tables in the library that it names, and in jaxloss."""

import math
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from reference import assert_close
from scipy import special

import jaxloss

pytestmark = [pytest.mark.extended, pytest.mark.usefixtures("unoptimized")]
GUIDE = (Path(__file__).parents[1] / "docs" / "migration.md").read_text()
# With equal sizes, an incorrect axis passes every shape check, so only the values detect it.
SHAPES = [(4, 4), (4, 4, 4), (2, 4, 5)]


def parametrize_table_rows(heading):
    table = GUIDE.partition(f"\n| {heading} | jaxloss |\n|---|---|\n")[2].partition("\n\n")[0]
    rows = re.findall(r"^\| `([^`]+)`[^|]* \| `([^`]+)`[^|]* \|$", table, re.MULTILINE)
    assert len(rows) == len(table.splitlines()) > 10
    return pytest.mark.parametrize(("source", "target"), rows, ids=[source[:50] for source, _ in rows])


def make_variables(shape, class_axis):
    """The guide's variable names, as NumPy values."""
    rng, class_count = np.random.default_rng(0), shape[class_axis]
    batch_shape = tuple(np.delete(shape, class_axis))
    x, y, z = np.float32(rng.normal(size=(3, *shape)))
    labels = rng.integers(0, class_count, batch_shape)
    mask = np.arange(labels.size).reshape(batch_shape) % 3 > 0
    return {
        "x": x,
        "y": y,
        "z": z,
        "p": special.softmax(x, class_axis),
        "q": special.softmax(y, class_axis),
        "labels": labels,
        "mask": mask,
        "padded_labels": np.where(mask, labels, -100),
        "class_mask": np.ones(shape, bool)
        if class_axis != -1
        else (y > 0) | np.eye(class_count, dtype=bool)[labels],
        "bits": np.float32(y > 0),
        "one_hot": np.eye(class_count, dtype=np.float32)[labels],
        "counts": np.float32(rng.integers(0, 5, shape)),
        "w": np.float32(rng.uniform(0.5, 2, shape)),
        "class_w": np.float32(rng.uniform(0.5, 2, class_count)),
        "column_w": np.float32(rng.uniform(0.5, 2, shape[-1])),
        "row_v": np.float32(rng.uniform(0.5, 50, shape[:-1])),
        "a": np.float32(rng.normal(size=(shape[0], shape[0]))),
        "b": np.float32(rng.normal(size=(shape[0], shape[0]))),
        "ids": np.arange(shape[0]),
        "frames": np.float32(rng.normal(size=(4, 4, shape[-1]))),
        "symbols": rng.integers(1, shape[-1], (4, 2)),
        "m": np.array([4, 3, 4, 4]),
        "n": np.array([2, 1, 2, 1]),
        "paddings": np.float32(np.arange(4) >= np.array([[4], [3], [4], [4]])),
        "label_paddings": np.float32(np.arange(2) >= np.array([[2], [1], [2], [1]])),
    }


SCALARS = {"d": 0.7, "eps": 0.1, "s": 1.5}


def evaluate_jax(expression, library, variables):
    namespace = vars(library) | {"jax": jax, "jnp": jnp, "math": math} | SCALARS
    return jax.jit(lambda variables: eval(expression, namespace | variables))(variables)


@parametrize_table_rows("`optax.losses`")
def test_optax(source, target):
    for shape in SHAPES:
        variables = make_variables(shape, -1)
        expected = evaluate_jax(source, optax.losses, variables).mean()
        assert_close(evaluate_jax(target, jaxloss, variables), expected, rtol=2e-5)


@parametrize_table_rows("`torch.nn.functional`")
def test_pytorch(source, target):
    import torch
    import torchvision

    namespace = (
        vars(torch.nn.functional) | {"torch": torch, "torchvision": torchvision, "math": math} | SCALARS
    )
    for shape in SHAPES:
        variables = make_variables(shape, 1)
        expected = eval(source, namespace | {name: torch.tensor(value) for name, value in variables.items()})
        assert_close(evaluate_jax(target, jaxloss, variables), expected.numpy(), rtol=2e-5)
