"""A row op on the logits of linear layers, by a linear backend on each device's shard."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from jax import lax

from jaxloss._backends.class_axis import ClassAxis
from jaxloss._backends.interface import Cotangents, Gradients, Outputs, RowData
from jaxloss._backends.linear_interface import LinearBackend, LinearCall, LinearOperands, MatmulConfig
from jaxloss._jax.sharding import DimensionNames, ShardInfo
from jaxloss._linear.chunk_loop import evaluate_in_chunks
from jaxloss._linear.materialized_logits import MaterializedLogits
from jaxloss._ops.evaluator import Evaluator, Operands
from jaxloss._ops.row_sharding import map_over_row_shards
from jaxloss._ops.selection import select_backend

IS_SHARED = LinearOperands(hidden=False, kernel=True, bias=True)


@dataclass(frozen=True, kw_only=True)
class LinearEvaluator(Evaluator):
    """The operands are the hidden states, kernel and bias of one layer after another."""

    configs: tuple[MatmulConfig, ...]
    chunk_size: int | None

    def list_pruned_evaluators(self, cotangents: Cotangents) -> list[Self]:
        """The linear kernel has no entropy, and its argmax takes instructions."""
        if "entropy" not in self.outputs or "entropy" in cotangents:
            return []
        if not isinstance(select_backend(self.op, self.call_spec, self.implementation), LinearBackend):
            return []
        return [
            replace(self, outputs=tuple(name for name in self.outputs if name not in unused_names))
            for unused_names in (("entropy",), ("entropy", "predictions"))
        ]

    def evaluate(
        self,
        operands: Operands,
        rows: RowData,
        cotangents: Cotangents,
        needs_grad: tuple[bool, ...],
        uses_reference: bool,
    ) -> tuple[Outputs, Gradients]:
        def evaluate_shard(
            shard: ShardInfo, operands: Operands, rows: RowData, cotangents: Cotangents
        ) -> Any:
            layers, shard_axes = _group_layers(operands), shard.axes.get("class", ())
            mesh_axes = self.class_mesh_axes + shard_axes
            class_count = layers[0].kernel.shape[self.configs[0].class_axis]
            has_static_width = isinstance(class_count, int)
            is_local = shard.device_count == 1 and not mesh_axes and has_static_width and not uses_reference
            matmul = self.call_spec.matmul
            assert matmul is not None
            call_spec = self.call_spec._replace(
                shape=(layers[0].hidden.shape[0], class_count),
                is_local=is_local,
                has_split_classes=not is_local,
                platform=shard.platform,
                matmul=matmul._replace(is_single_shard=matmul.is_single_shard and shard.device_count == 1),
                outputs=self.outputs,
            )
            backend = None if uses_reference else select_backend(self.op, call_spec, self.implementation)
            class_axis = ClassAxis(-1, mesh_axes, is_local and shard.platform == "cpu")
            flags = _group_layers(needs_grad)
            call = LinearCall(
                class_axis, layers, self.configs, *rows, self.outputs, cotangents, flags, shard, class_count
            )
            linear_backend = backend if isinstance(backend, LinearBackend) else MaterializedLogits(backend)
            outputs, gradients = evaluate_in_chunks(linear_backend, self.op, call, self.chunk_size)
            return outputs, sum(
                (layer._replace(hidden=lax.psum(layer.hidden, shard_axes)) for layer in gradients), ()
            )

        dimensions = [
            names for index, config in enumerate(self.configs) for names in _name_dimensions(config, index)
        ]
        args = operands, rows, cotangents
        return map_over_row_shards(
            evaluate_shard, self, dimensions, args, needs_grad, is_differentiable=uses_reference
        )


def _name_dimensions(config: MatmulConfig, layer_index: int) -> tuple[DimensionNames, ...]:
    """For the operands of one layer. Layers share their classes, but not their features."""
    weights = f"whole_weights{layer_index}"
    return (
        f"whole_features{layer_index}",
        f"class {weights}" if config.is_tied else f"{weights} class",
        "class",
    )


def _group_layers(operands: Sequence[Any]) -> tuple[LinearOperands, ...]:
    return tuple(LinearOperands(*operands[start : start + 3]) for start in range(0, len(operands), 3))
