"""The losses in which an example spans several rows, on four devices."""

import math
import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from reference import assert_close

import jaxloss

pytestmark = pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
rng = np.random.default_rng(0)


def measure_largest_collective(axis_type, step, arrays, specs):
    """Check the result against one device, and return the element count of the largest collective."""
    mesh = jax.make_mesh((2, 2), ("data", "model"), axis_types=(axis_type, axis_type))
    sharded_arrays = [
        jax.device_put(*pair)
        for pair in zip(arrays, (NamedSharding(mesh, spec) for spec in specs), strict=True)
    ]
    with jax.set_mesh(mesh):
        program = jax.jit(step).lower(*sharded_arrays).compile()
        results = program(*sharded_arrays)
    for actual, expected in zip(*map(jax.tree.leaves, (results, jax.jit(step)(*arrays))), strict=True):
        assert_close(actual, expected, 1e-4, 1e-5 * abs(expected).max())
    collective_types = re.findall(
        r"= (.*?) (?:all-\w+|all-to-all|collective-permute|reduce-scatter)\(", program.as_text()
    )
    return max(
        math.prod(map(int, re.findall(r"\d+", sizes)))
        for sizes in re.findall(r"\[.*?\]", " ".join(collective_types))
    )


@pytest.mark.parametrize(
    "specs", [(P(("data", "model")),) * 2, (P("data"), P("model")), (P(), P("data", "model"))], ids=str
)
def test_info_nce_uses_every_key_and_communicates_only_embeddings(axis_type, specs):
    queries, keys = np.float32(rng.normal(size=(88, 6))), np.float32(rng.normal(size=(100, 6)))

    def compute_loss(queries, keys, temperature, mask):
        return jaxloss.info_nce(queries, keys, temperature=temperature, symmetric=True, where=mask)

    arrays = queries, keys, np.float32(0.2), np.arange(88) % 5 > 0
    assert (
        measure_largest_collective(
            axis_type, jax.value_and_grad(compute_loss, (0, 1, 2)), arrays, [*specs, P(), specs[0]]
        )
        <= keys.size
    )


def test_dice_over_sharded_pixels(axis_type):
    arrays = np.float32(rng.uniform(size=(4, 70, 20, 3))), rng.integers(0, 4, (4, 70, 20))
    step = jax.value_and_grad(lambda p, labels: jaxloss.dice(p, labels, valid=labels < 3))
    assert measure_largest_collective(axis_type, step, arrays, [P("data", "model")] * 2) <= 4 * 20 * 3


def test_ctc_communicates_only_its_sum(axis_type):
    arrays = np.float32(rng.normal(size=(4, 50, 29))), rng.integers(1, 29, (4, 9))
    step, specs = jax.value_and_grad(jaxloss.ctc), [P(("data", "model"))] * 2
    # The sum, and the scaled sum that replaces it if it overflows.
    assert measure_largest_collective(axis_type, step, arrays, specs) == 2


def test_ctc_with_sharded_frames_and_replicated_labels(axis_type):
    arrays = np.float32(rng.normal(size=(4, 10, 6))), rng.integers(1, 6, (4, 3))
    assert (
        measure_largest_collective(
            axis_type, jax.value_and_grad(jaxloss.ctc), arrays, [P("data", "model"), P()]
        )
        <= arrays[0].size
    )
