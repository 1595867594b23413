"""Split `params` into trained arrays, untrained arrays, and an adapter that rebuilds the model.

Flax and Equinox are never imported here: a caller that passes one of their modules has imported them.
"""

import sys
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxloss._train.arrays import convert_to_device_array, is_list_of_numbers, map_arrays, match_dtypes


class Weights(NamedTuple):
    trained: Any
    untrained: Any = None


class ModelAdapter:
    """The adapter for a pytree of arrays, all of which are trained."""

    def build_model(self, weights: Weights, training: bool = True) -> Any:
        return weights.trained

    def extract_weights(self, model: Any, weights: Weights) -> Weights:
        """The weights of `model`, which was built from `weights` and then passed to `loss_fn`."""
        return weights


class _EquinoxAdapter(ModelAdapter):
    def __init__(self, static: Any) -> None:
        self.static = static

    def build_model(self, weights: Weights, training: bool = True) -> Any:
        equinox = sys.modules["equinox"]
        model = equinox.combine(*weights, self.static)
        return model if training else equinox.nn.inference_mode(model)


class _NnxAdapter(ModelAdapter):
    def __init__(self, graph: Any) -> None:
        self.graph = graph

    def build_model(self, weights: Weights, training: bool = True) -> Any:
        model = sys.modules["flax.nnx"].merge(self.graph, *weights, copy=True)
        if not training:
            for module in _find_modules("flax.nnx", model):
                module.eval()
        return model

    def extract_weights(self, model: Any, weights: Weights) -> Weights:
        graph, new_weights = _split_nnx(model)
        if graph != self.graph:
            # A change of only the training mode is allowed, so compare the graphs in inference mode.
            new_graph, _ = _split_nnx(_NnxAdapter(graph).build_model(new_weights, training=False))
            old_graph, _ = _split_nnx(self.build_model(weights, training=False))
            if new_graph != old_graph:
                raise ValueError(
                    "loss_fn added or changed an attribute of the module, which a compiled step cannot "
                    "preserve. Store it in an nnx.Variable that exists from the start. Remove the variables "
                    "of sow() with nnx.pop, and return them as metrics."
                )
            self.graph = graph
        return match_dtypes(new_weights, weights, "the module")


def split_params(params: Any) -> tuple[ModelAdapter, Weights]:
    adapter: ModelAdapter
    if _find_modules("flax.nnx", params):
        if len(_find_modules("flax.nnx", params)) < len(_flatten_to_modules("flax.nnx", params)):
            raise TypeError(
                "params mixes NNX modules and arrays. Put each array in a module, as an nnx.Param."
            )
        graph, weights = _split_nnx(params)
        adapter = _NnxAdapter(graph)
        weights = Weights(
            map_arrays(_convert_nnx_parameter, weights.trained, "params"),
            map_arrays(convert_to_device_array, weights.untrained, "params"),
        )
    elif _find_modules("equinox", params):
        adapter, weights = _split_equinox(params)
    else:
        adapter, weights = ModelAdapter(), Weights(map_arrays(_convert_parameter, params, "params"))
    if not jax.tree.leaves(weights.trained):
        raise ValueError("params contains no arrays, so there is nothing to train.")
    return adapter, weights


def _convert_parameter(leaf: Any, name: str) -> Array:
    if callable(leaf):
        raise TypeError(
            f"{name} is not an array. Pass arrays, or a Flax NNX or Equinox module. "
            "For Flax Linen, pass the 'params' that init returns."
        )
    array = convert_to_device_array(leaf, name)
    if jnp.issubdtype(array.dtype, jnp.signedinteger) and array.dtype.itemsize >= 4:
        return array.astype(float)  # Python's integers have this dtype.
    return _check_trainable(array, name, "Close over it in loss_fn")


def _convert_nnx_parameter(leaf: Any, name: str) -> Array:
    return _check_trainable(
        convert_to_device_array(leaf, name), name, "Store it in an nnx.Variable that is not an nnx.Param"
    )


def _check_trainable(array: Array, name: str, freeze_hint: str) -> Array:
    if not jnp.issubdtype(array.dtype, jnp.inexact):
        raise TypeError(
            f"{name} has dtype {array.dtype}, which has no gradient. {freeze_hint} if it is a quantized "
            "weight, a mask or an index. To train it, convert it to floats."
        )
    return array


def _split_nnx(model: Any) -> tuple[Any, Weights]:
    nnx = sys.modules["flax.nnx"]
    graph, trained, untrained = nnx.split(model, nnx.Param, ...)
    return graph, Weights(trained, untrained)


def _split_equinox(params: Any) -> tuple[ModelAdapter, Weights]:
    equinox = sys.modules["equinox"]

    def convert_node(node: Any, name: str) -> Any:
        if not isinstance(node, equinox.Module):
            return _convert_parameter(node, name)
        return jax.tree.map(
            lambda x: convert_to_device_array(x, name) if isinstance(x, Array | np.ndarray) else x, node
        )

    params = map_arrays(
        convert_node, params, "params", lambda x: _is_module("equinox", x) or is_list_of_numbers(x)
    )
    trained, remainder = equinox.partition(params, equinox.is_inexact_array)
    untrained, static = equinox.partition(remainder, equinox.is_array)
    return _EquinoxAdapter(static), Weights(trained, untrained)


def _is_module(library: str, node: Any) -> bool:
    return isinstance(node, getattr(sys.modules.get(library), "Module", ()))


def _flatten_to_modules(library: str, tree: Any) -> list:
    return jax.tree.leaves(tree, is_leaf=lambda node: _is_module(library, node))


def _find_modules(library: str, tree: Any) -> list:
    return [node for node in _flatten_to_modules(library, tree) if _is_module(library, node)]
