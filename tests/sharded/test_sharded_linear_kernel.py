"""The linear kernel runs on each device's tokens and classes."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from kernels import create_linear_table, emulate_linear_kernel
from platforms import emulate_platform
from reference import assert_close, to_float64

import jaxloss

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
rng = np.random.default_rng(0)
HIDDEN, EMBEDDING, BIAS = (
    jnp.asarray(rng.normal(size=shape), jnp.bfloat16) for shape in [(4, 5, 8), (1200, 8), (1200,)]
)
# Only the last shard's sum overflows for the first token, and a shard of 300 classes has only -inf.
BIAS = BIAS.at[300:600].set(-np.inf)
HIDDEN = HIDDEN.at[0, 0].set(30 * EMBEDDING[1100])
LABELS = rng.integers(600, 1197, (4, 5))
LABELS[1], LABELS[2, :3] = rng.integers(0, 300, 5), -100


def compute_loss(hidden, embedding, bias, labels, **keywords):
    loss, aux = jaxloss.linear_cross_entropy(
        hidden, embedding.T, labels, bias=bias, where=labels != -100, z_loss=1e-3, return_aux=True, **keywords
    )
    return loss, aux.predictions


def compute_uneven_loss(hidden, embedding, bias, labels, **keywords):
    """The devices do not divide the classes, so XLA pads the last shard."""
    arrays = jax.lax.optimization_barrier((embedding[:1197], bias[:1197]))
    if not keywords:
        arrays = jax.lax.with_sharding_constraint(arrays, P(("data", "model")))
    return compute_loss(hidden, *arrays, labels, **keywords)


def compute_manual_loss(*arrays, **keywords):
    if keywords:
        return compute_loss(*arrays, **keywords)
    compute_shard = functools.partial(compute_loss, class_axis_name="model")
    return jax.shard_map(compute_shard, in_specs=(P(), P("model"), P("model"), P()), out_specs=P())(*arrays)


@pytest.mark.parametrize(
    ("loss", "axis_type", "token_spec", "embedding_spec", "class_count"),
    [
        (compute_loss, AUTO, P(("data", "model")), P(), 1216),
        (compute_loss, EXPLICIT, P(("data", "model")), P(None, ("data", "model")), 1216),
        (compute_loss, AUTO, P("data"), P("model", "data"), 640),
        (compute_loss, EXPLICIT, P(), P(("data", "model")), 320),
        (compute_uneven_loss, AUTO, P(), P(("data", "model")), 320),
        (compute_manual_loss, AUTO, P(), P("model"), 640),
    ],
    ids=["tokens", "FSDP", "tokens, FSDP and classes", "classes", "uneven classes", "shard_map"],
)
def test_matches_one_device(
    set_tuning_table, monkeypatch, loss, axis_type, token_spec, embedding_spec, class_count
):
    set_tuning_table(create_linear_table())
    kernel_shapes = emulate_linear_kernel(monkeypatch)
    mesh = jax.make_mesh((2, 2), ("data", "model"), (axis_type,) * 2)
    specs = token_spec, embedding_spec, P(*embedding_spec[:1]), token_spec
    arrays = HIDDEN, EMBEDDING, BIAS, LABELS
    step = jax.value_and_grad(loss, (0, 1, 2), has_aux=True)
    (expected, expected_predictions), exact_gradients = jax.jit(
        functools.partial(step, implementation="xla")
    )(*(array.astype(np.float32) for array in arrays[:3]), LABELS)
    with emulate_platform("cuda"), jax.set_mesh(mesh):
        sharded = jax.device_put(arrays, tuple(NamedSharding(mesh, spec) for spec in specs))
        program = jax.jit(step).lower(*sharded).compile()
        (actual, predictions), gradients = program(*sharded)
    assert (class_count, 64) in kernel_shapes
    assert_close(actual, expected)
    assert predictions.tolist() == expected_predictions.tolist()
    for gradient, exact in zip(*jax.tree.map(to_float64, (gradients, exact_gradients)), strict=True):
        assert np.linalg.norm(gradient - exact) < 3e-3 * np.linalg.norm(exact)


def test_four_h100s_run_it_on_their_shards(set_tuning_table):
    pytest.importorskip("jax_plugins.xla_cuda13")
    from benchmarks.gpu_specs import GPU_SPECS, create_aot_devices, use_default_gpu

    set_tuning_table(create_linear_table())
    mesh = jax.sharding.Mesh(np.reshape(create_aot_devices(GPU_SPECS["H100"], 4), (2, 2)), ("data", "model"))
    arguments = [
        jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, spec))
        for shape, dtype, spec in [
            ((8, 1024, 2560), "bfloat16", P("data")),
            ((2560, 128256), "bfloat16", P("data", "model")),
            ((8, 1024), "int32", P("data")),
        ]
    ]
    with use_default_gpu("H100"):
        step = jax.jit(jax.value_and_grad(jaxloss.linear_cross_entropy, (0, 1)))
        text = step.lower(*arguments).compile().as_text()
    assert set(re.findall(r"= \(bf16(\S+)\{.*mosaic_gpu", text)) == {"[4096,64128]"}
    assert not re.search(r"\[4096,\d{5,}\]\S* (all-|reduce-scatter)", text)


def test_each_device_selects_the_size_of_its_masked_chunk():
    hidden, labels = jnp.tile(HIDDEN[:, :4].astype(np.float32), (1, 300, 1)), np.tile(LABELS[:, :4] % 7, 300)
    arrays = hidden, EMBEDDING[:7].astype(np.float32).T, labels, np.arange(1200) < 400 * np.arange(4)[:, None]
    step = jax.value_and_grad(lambda h, w, y, mask: jaxloss.linear_cross_entropy(h, w, y, where=mask), (0, 1))
    mesh = jax.make_mesh((4,), ("data",), (AUTO,))
    shardings = tuple(NamedSharding(mesh, spec) for spec in (P("data"), P(), P("data"), P("data")))
    expected = jax.jit(step)(*arrays)
    with emulate_platform("cuda"):
        actual = jax.jit(step)(*jax.device_put(arrays, shardings))
    jax.tree.map(functools.partial(assert_close, rtol=1e-4, atol=1e-6), actual, expected)
