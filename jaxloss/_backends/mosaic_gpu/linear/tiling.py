"""How the linear kernel divides the logits into tiles, and in which order its clusters visit them."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

SWIZZLE_BYTES = 128
"""The width of every matrix in shared memory."""
SWIZZLE_ROW_COUNT = 8
CONSUMER_COUNT = 2
"""The warpgroups that multiply. One more loads their operands."""
OUTPUT_BUFFER_COUNT = 2
_BARRIER_BYTES = 1024
_GROUP_TOKEN_COUNT = 2048
"""So many tokens share each tile of the weights while it is in L2."""


class LinearKernelConfig(NamedTuple):
    tile_token_count: int
    tile_class_count: int
    cluster_size: int
    """The blocks of a cluster take different tokens, and share one multicast of the weights."""
    ping_pong: bool
    """Whether the consumers take turns at whole tiles, so that one's epilogue overlaps the other's matmul."""

    @property
    def consumer_token_count(self) -> int:
        return self.tile_token_count // (1 if self.ping_pong else CONSUMER_COUNT)

    @property
    def cluster_token_count(self) -> int:
        return self.tile_token_count * self.cluster_size

    def count_stages(self, shared_memory_bytes: int, has_output: bool) -> int:
        """The number of slices of the operands that fit beside the output's buffers."""
        output_row_count = has_output * CONSUMER_COUNT * OUTPUT_BUFFER_COUNT * self.consumer_token_count
        row_count = (shared_memory_bytes - _BARRIER_BYTES) // SWIZZLE_BYTES - output_row_count
        return row_count // (self.tile_token_count + self.tile_class_count)


class Schedule(NamedTuple):
    """Each cluster stays on its SMs, and takes every `cluster_count`-th tile."""

    config: LinearKernelConfig
    token_tile_count: int
    """Of `config.cluster_token_count` tokens each."""
    class_tile_count: int
    cluster_count: int

    def count_tiles(self, cluster_index: Any) -> Array:
        total = self.token_tile_count * self.class_tile_count
        return lax.div(total - cluster_index + self.cluster_count - 1, jnp.int32(self.cluster_count))

    def locate_tile(self, cluster_index: Any, tile_index: Any) -> tuple[Array, Array]:
        """Its indices along the tokens and the classes. A group of tokens visits all classes in turn."""
        group_size = jnp.int32(max(1, _GROUP_TOKEN_COUNT // self.config.cluster_token_count))
        index, group_tile_count = (
            tile_index * self.cluster_count + cluster_index,
            group_size * self.class_tile_count,
        )
        group_start, offset = lax.div(index, group_tile_count) * group_size, lax.rem(index, group_tile_count)
        size = jnp.minimum(group_size, self.token_tile_count - group_start)
        return group_start + lax.rem(offset, size), lax.div(offset, size)


def create_schedule(
    config: LinearKernelConfig, token_count: int, class_count: int, sm_count: int
) -> Schedule:
    counts = -(-token_count // config.cluster_token_count), -(-class_count // config.tile_class_count)
    return Schedule(config, *counts, min(sm_count // config.cluster_size, counts[0] * counts[1]))
