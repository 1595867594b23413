"""The package's imports run one way, and private JAX API cannot break what does not need it."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

import jaxloss

PACKAGE = Path(jaxloss.__file__).parent
LAYERS = ["_train", "_losses", "_api", "_linear", "_ops", "_backends", "_numerics", "_jax"]
MODULE_PATHS = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


def find_imports(path):
    """The package's modules that `path` imports, within functions and for type checkers too."""
    names = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            submodules = [f"{node.module}.{alias.name}" for alias in node.names]
            names |= {name if name in MODULE_PATHS else node.module for name in submodules}
    return names & MODULE_PATHS.keys()


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_down(layer):
    imported = {name for path in (PACKAGE / layer).rglob("*.py") for name in find_imports(path)}
    assert imported
    assert {name.partition(".")[2].partition(".")[0] for name in imported} <= set(
        LAYERS[LAYERS.index(layer) :]
    )


def test_there_is_no_import_cycle():
    graph = {name: find_imports(path) for name, path in MODULE_PATHS.items()}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == graph.keys()


def test_private_api_and_version_branches_are_in_one_file():
    pattern = re.compile(r"jax\._src|__version_info__")
    assert [path.name for path in MODULE_PATHS.values() if pattern.search(path.read_text())] == ["compat.py"]


def test_losses_run_when_private_imports_fail():
    script = """
import builtins

def import_public_only(name, globals=None, *args, original=builtins.__import__, **keywords):
    if name.startswith("jax._src") and (globals or {}).get("__name__", "").startswith("jaxloss"):
        raise ImportError(name)
    return original(name, globals, *args, **keywords)

builtins.__import__ = import_public_only
import jax, jax.numpy as jnp, jaxloss

logits = jnp.zeros(2)
print(*jax.jit(jax.grad(jaxloss.mse))(logits, jnp.ones(2)))
print(*jax.jit(jax.grad(lambda x: jaxloss.softmax_cross_entropy(x, 0, implementation="xla")))(logits))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == [
        "-1.0",
        "-1.0",
        "-0.5",
        "0.5",
    ]
