"""With a tuning table, "auto" runs the kernel on each device's rows, and XLA on sharded classes."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from kernels import create_table, register_recording_kernel
from platforms import emulate_platform
from reference import assert_close

import jaxloss
from jaxloss import softmax_cross_entropy

ROWS, CLASSES = P("data"), P(None, None, "data")
rng = np.random.default_rng(0)
LOGITS, TEACHER = rng.normal(size=(2, 4, 5, 1036)).astype(np.float32)
LABELS = rng.integers(0, 1030, (4, 5))
HIDDEN, KERNEL = (rng.normal(size=shape).astype(np.float32) for shape in [(4, 5, 3), (3, 1036)])
with_axis_types = pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)


def compute_shifted(logits, labels, **keywords):
    logits, labels = logits[:, :-1].reshape(-1, logits.shape[-1]), labels[:, 1:].ravel()
    return softmax_cross_entropy(logits, labels, where=labels > 99, label_smoothing=0.1, **keywords)


@pytest.mark.parametrize(
    ("axis_type", "spec", "batch_size", "expected"),
    [
        (AxisType.Auto, ROWS, 32, (2, True)),
        (AxisType.Explicit, ROWS, 32, (2, True)),
        (AxisType.Auto, ROWS, 4, (3, False)),
        (AxisType.Auto, CLASSES, 32, (3, False)),
    ],
    ids=["auto", "explicit", "small shards", "classes"],
)
def test_passes_on_four_h100s(axis_type, spec, batch_size, expected):
    pytest.importorskip("jax_plugins.xla_cuda13")
    from benchmarks.gpu_specs import GPU_SPECS, create_aot_devices, use_default_gpu
    from benchmarks.hlo import analyze_program

    mesh = jax.sharding.Mesh(create_aot_devices(GPU_SPECS["H100"], 4), "data", axis_types=(axis_type,))
    logits, labels = (
        jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, P(*spec[: len(shape)])))
        for shape, dtype in [((batch_size, 1024, 32768), "bfloat16"), ((batch_size, 1024), "int32")]
    )
    step = jax.value_and_grad(lambda x, y: softmax_cross_entropy(x[:, :-1].astype(jnp.float32), y[:, 1:]))
    with use_default_gpu("H100"):
        program = jax.jit(step).lower(logits, labels).compile()
    assert (analyze_program(program, logits).passes, "mosaic_gpu" in program.as_text()) == expected
    assert "all-gather" not in program.as_text()


@pytest.fixture
def run_sharded(set_tuning_table, monkeypatch):
    """Compare "auto" on a mesh with XLA on one device. Return the shapes that the kernel was traced for."""
    set_tuning_table(create_table(backend="recording"))
    kernel_inputs = register_recording_kernel(monkeypatch)

    def run_on_mesh(loss, axis_types, arrays, specs):
        names = ("data", "model")[: len(axis_types)]
        mesh = jax.make_mesh((4,) if len(names) == 1 else (2, 2), names, axis_types)
        sharded = jax.device_put(arrays, [NamedSharding(mesh, spec) for spec in specs])
        with emulate_platform("cuda"):
            expected = jax.jit(jax.value_and_grad(functools.partial(loss, implementation="xla")))(*arrays)
            with jax.set_mesh(mesh):
                program = jax.jit(jax.value_and_grad(loss)).lower(*sharded).compile()
                actual = program(*sharded)
        jax.tree.map(functools.partial(assert_close, rtol=1e-4, atol=1e-6), actual, expected)
        assert not re.search(r"\d{3}\]\S* (all-gather|all-to-all)", program.as_text())
        return {shape for shape, _ in kernel_inputs}

    return run_on_mesh


@with_axis_types
def test_a_shift_of_sharded_rows(run_sharded, axis_type):
    assert (5, 1036) in run_sharded(compute_shifted, (axis_type,), [LOGITS, LABELS], [ROWS] * 2)


@with_axis_types
def test_a_data_parallel_linear_loss(run_sharded, axis_type):
    arrays, specs = [HIDDEN, KERNEL, LABELS], [ROWS, P(), ROWS]
    assert (5, 1036) in run_sharded(jaxloss.linear_cross_entropy, (axis_type,), arrays, specs)


def test_a_shift_inside_shard_map(run_sharded):
    def compute_total(logits, labels, **keywords):
        loss = functools.partial(compute_shifted, reduction="sum", **keywords)
        if keywords:
            return loss(logits, labels)
        compute_shard = lambda *shards: jax.lax.psum(loss(*shards), "data")  # noqa: E731
        return jax.shard_map(compute_shard, in_specs=ROWS, out_specs=P())(logits, labels)

    assert run_sharded(compute_total, (AxisType.Auto,), [LOGITS, LABELS], [ROWS] * 2) == {(5, 1036)}


def compute_with_odd_width(logits, targets, **keywords):
    """The devices do not divide the classes, so XLA pads the last shard."""
    arrays = logits[..., :1033], targets[..., :1033] / targets[..., :1033].sum(-1, keepdims=True)
    if not keywords:
        arrays = jax.lax.with_sharding_constraint(jax.lax.optimization_barrier(arrays), CLASSES)
    return softmax_cross_entropy(*arrays, label_smoothing=0.1, **keywords)


@pytest.mark.parametrize(
    ("loss", "axis_type", "targets"),
    [
        (compute_shifted, AxisType.Auto, LABELS),
        (compute_shifted, AxisType.Explicit, LABELS),
        (jaxloss.kl_divergence, AxisType.Auto, TEACHER),
        (compute_with_odd_width, AxisType.Auto, np.exp(TEACHER)),
    ],
    ids=["labels", "explicit", "divergence", "padded soft targets"],
)
def test_sharded_classes_go_to_xla(run_sharded, loss, axis_type, targets):
    shapes = run_sharded(loss, (axis_type,), [LOGITS, targets], [CLASSES, P(*CLASSES[: targets.ndim])])
    # JAX traces a partitioned call once for the whole arrays.
    assert all(shape[-1] > 1000 for shape in shapes)


def test_auto_axes_beside_explicit_ones_go_to_xla(run_sharded):
    axis_types = AxisType.Explicit, AxisType.Auto
    assert not run_sharded(compute_shifted, axis_types, [LOGITS, LABELS], [P("data", None, "model"), ROWS])


def test_one_device_of_a_host_takes_the_kernel(set_tuning_table):
    set_tuning_table(create_table())
    lowered = jax.jit(jax.grad(compute_shifted)).trace(LOGITS, LABELS).lower(lowering_platforms=("cuda",))
    assert "mosaic_gpu" in lowered.as_text()
