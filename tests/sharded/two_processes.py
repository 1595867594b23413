"""One of two `jax.distributed` processes on loopback: `two_processes.py PORT RANK`."""

import sys

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxloss


def compute_fused_loss(hidden, kernel, labels):
    return jaxloss.linear_cross_entropy(hidden, kernel, labels, where=labels % 3 > 0, chunk_size=4)


def compute_unfused_loss(hidden, kernel, labels):
    return jaxloss.softmax_cross_entropy(hidden @ kernel, labels, where=labels % 3 > 0)


def main(port, rank):
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, int(rank), cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    rng = np.random.default_rng(0)
    arrays = (
        rng.normal(size=(24, 6)).astype("f4"),
        rng.normal(size=(6, 10)).astype("f4"),
        rng.integers(0, 10, 24),
    )
    expected = jax.jit(jax.value_and_grad(compute_unfused_loss, (0, 1)))(*arrays)
    for axis_type in (AxisType.Auto, AxisType.Explicit):
        for names in (("data", "model"), ("model", "data")):
            mesh = jax.sharding.Mesh(
                np.reshape(jax.devices(), (2, 2)), names, axis_types=(axis_type, axis_type)
            )
            shardings = [NamedSharding(mesh, spec) for spec in (P("data"), P(None, "model"), P("data"))]
            arguments = [
                jax.make_array_from_callback(a.shape, s, a.__getitem__)
                for a, s in zip(arrays, shardings, strict=True)
            ]
            for loss in (compute_fused_loss, compute_unfused_loss):
                with jax.set_mesh(mesh):
                    actual = jax.jit(jax.value_and_grad(loss, (0, 1)))(*arguments)
                for array, expected_array in zip(
                    jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True
                ):
                    for shard in array.addressable_shards:
                        np.testing.assert_allclose(
                            shard.data, np.asarray(expected_array)[shard.index], atol=1e-5
                        )
    print(f"process {rank} of {jax.process_count()} agrees")


if __name__ == "__main__":
    main(*sys.argv[1:])
