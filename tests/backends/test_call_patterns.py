"""Calls as users write them: the passes that "auto" takes on an H100, and that the results do not change."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from kernels import create_table, register_recording_kernel
from platforms import emulate_platform
from reference import assert_close

import jaxloss
from jaxloss import softmax_cross_entropy
from jaxloss._backends.mosaic_gpu.rows.backend import RowKernelBackend
from jaxloss._backends.tuning import GpuSpec
from jaxloss._jax import compat

pytestmark = [pytest.mark.extended, pytest.mark.usefixtures("unoptimized")]
SHAPE = 8, 1024, 32768
compute_step = jax.value_and_grad(softmax_cross_entropy)


def shift_inputs(logits, labels):
    return logits[:, :-1], labels[:, 1:]


def flatten_inputs(logits, labels):
    return logits.reshape(-1, logits.shape[-1]), labels.ravel()


def cast_inputs(logits, labels):
    return logits.astype(jnp.float32), labels


def count_passes(function, *specs):
    """Return the passes on an H100, rounded since a slice is a little smaller, and whether a kernel runs."""
    pytest.importorskip("jax_plugins.xla_cuda13")
    from benchmarks.gpu_specs import GPU_SPECS, create_aot_sharding, use_default_gpu
    from benchmarks.hlo import analyze_program

    specs = specs or ((SHAPE, "bfloat16"), (SHAPE[:-1], "int32"))
    arguments = [
        jax.ShapeDtypeStruct(*spec, sharding=create_aot_sharding(GPU_SPECS["H100"])) for spec in specs
    ]
    with use_default_gpu("H100"):
        program = jax.jit(function).lower(*arguments).compile()
    return round(analyze_program(program, arguments[0]).passes), "mosaic_gpu" in program.as_text()


PRODUCERS = {
    "causal shift": (shift_inputs, 2),
    "cast": (cast_inputs, 2),
    "cast, flattened shift": (lambda x, y: flatten_inputs(*shift_inputs(*cast_inputs(x, y))), 2),
    "transpose": (lambda x, y: (x.swapaxes(0, 1), y.T), 3),
    "division": (lambda x, y: (x / 0.7, y), 3),
    "offset": (lambda x, y: (x + jnp.arange(x.shape[-1]).astype(x.dtype), y), 3),
    "class mask": (lambda x, y: (jnp.where(jnp.arange(x.shape[-1]) < 32000, x, -jnp.inf), y), 3),
}


@pytest.mark.parametrize("name", PRODUCERS)
def test_passes_behind_a_producer(name):
    """XLA takes 3."""
    produce, passes = PRODUCERS[name]
    step = jax.value_and_grad(lambda *arrays: softmax_cross_entropy(*produce(*arrays)))
    assert count_passes(step) == (passes, passes == 2)


def differentiate_shifted(loss):
    return jax.value_and_grad(lambda *arrays: loss(*shift_inputs(*arrays)))


def scan_over_batch(logits, labels):
    return jax.lax.map(lambda pair: softmax_cross_entropy(*pair), (logits, labels)).sum()


WRAPPERS = {
    "scaled": (jax.value_and_grad(lambda x, y: softmax_cross_entropy(*shift_inputs(x, y)) / 3), 3, True),
    "scaled, gradient only": (jax.grad(lambda x, y: softmax_cross_entropy(x, y) / 3), 2, True),
    "nnx.jit of the step": (nnx.jit(compute_step), 2, True),
    "inner jit": (jax.value_and_grad(jax.jit(softmax_cross_entropy)), 3, True),
    "checkpoint": (jax.value_and_grad(jax.checkpoint(softmax_cross_entropy)), 3, True),
    "shift outside jit": (differentiate_shifted(jax.jit(softmax_cross_entropy)), 3, False),
    "shift outside nnx.jit of the step": (lambda x, y: nnx.jit(compute_step)(*shift_inputs(x, y)), 3, False),
    "shift outside checkpoint": (differentiate_shifted(jax.checkpoint(softmax_cross_entropy)), 5, False),
    "float32 gradient": (lambda x, y: compute_step(*cast_inputs(x, y)), 4, False),
}
"""The last four are XLA's own counts. It takes 3 for the others, and 4 for `checkpoint`."""


@pytest.mark.parametrize("name", WRAPPERS)
def test_passes_inside_a_wrapper(name):
    step, *expected = WRAPPERS[name]
    assert count_passes(step) == tuple(expected)


@pytest.mark.parametrize(("wrap", "expected"), [(lambda loss: loss, (3, True)), (jax.jit, (7, False))])
def test_passes_of_a_shifted_divergence(set_tuning_table, wrap, expected):
    """XLA takes 7."""
    config = tuple(RowKernelBackend(GpuSpec(), None).get_kernel_config()._asdict().items())
    set_tuning_table(create_table(op="js_divergence", options=("beta",), backend="row_kernel", config=config))
    step = jax.value_and_grad(lambda *arrays: wrap(jaxloss.js_divergence)(*(x[:, :-1] for x in arrays)))
    assert count_passes(step, *[(SHAPE, "bfloat16")] * 2) == expected


def has_kernel(function, *specs):
    arguments = [jax.ShapeDtypeStruct(*spec) for spec in specs]
    return "mosaic_gpu" in jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()


def test_one_cached_trace_takes_the_backend_of_each_caller(set_tuning_table):
    set_tuning_table(create_table())
    loss, whole = jax.jit(softmax_cross_entropy), (((2, 8, 512), "bfloat16"), ((2, 8), "int32"))
    shifted = ((2, 7, 512), "bfloat16"), ((2, 7), "int32")
    assert has_kernel(loss, *shifted)
    assert not has_kernel(lambda *arrays: loss(*shift_inputs(*arrays)), *whole)
    assert has_kernel(lambda *arrays: loss(*arrays), *shifted)
    assert not has_kernel(scan_over_batch, *whole)


def test_without_the_lowering_stack_an_argument_goes_to_xla(set_tuning_table, monkeypatch):
    set_tuning_table(create_table())
    monkeypatch.setattr(compat, "get_lowering_stack", list)
    assert not has_kernel(softmax_cross_entropy, ((8, 512), "bfloat16"), ((8,), "int32"))


def test_a_language_model_in_nnx_takes_the_kernel(set_tuning_table):
    set_tuning_table(create_table())
    graph, state = nnx.split(nnx.Linear(4, 512, use_bias=False, dtype=jnp.bfloat16, rngs=nnx.Rngs(0)))

    @nnx.jit
    def run_step(model, hidden, labels):
        compute_loss = lambda model: softmax_cross_entropy(*cast_inputs(*shift_inputs(model(hidden), labels)))  # noqa: E731
        return nnx.value_and_grad(compute_loss)(model)

    specs = ((2, 8, 4), "float32"), ((2, 8), "int32")
    assert has_kernel(lambda *arrays: run_step(nnx.merge(graph, state, copy=True), *arrays), *specs)


rng = np.random.default_rng(0)
LOGITS, TEACHER = (jnp.asarray(rng.normal(size=(2, 5, 260)), "bfloat16") for _ in range(2))
LOGITS = LOGITS.at[:, -1].set(jnp.nan)
LABELS = rng.integers(0, 260, (2, 5))
WEIGHTS = rng.random((2, 4)).astype(np.float32)


def assert_same_as_xla(create_program, *arguments):
    """`create_program` gets the keywords that select the implementation."""
    with emulate_platform("cuda"):
        actual, expected = (
            jax.jit(create_program(implementation=name))(*arguments) for name in ("auto", "xla")
        )
    for leaf, expected_leaf in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        assert leaf.dtype == expected_leaf.dtype
        is_rounded = leaf.dtype in (jnp.bfloat16, jnp.float16)
        assert_close(leaf, expected_leaf, rtol=2**-7 if is_rounded else 1e-5, atol=1e-7)


@pytest.mark.parametrize(("dtype", "loss_scale"), [("bfloat16", 1), ("float16", 2**20)])
def test_the_kernel_reads_a_shifted_cast_in_place(mosaic, set_tuning_table, dtype, loss_scale):
    set_tuning_table(create_table(dtype=dtype))

    def create_step(**keywords):
        def compute_loss(logits):
            weights = WEIGHTS.ravel() / loss_scale
            arrays = flatten_inputs(*cast_inputs(*shift_inputs(logits, LABELS)))
            loss = softmax_cross_entropy(*arrays, weights=weights, reduction="sum", **keywords)
            return loss if loss_scale == 1 else loss * loss_scale

        return jax.value_and_grad(compute_loss)

    with emulate_platform("cuda"):
        # Only the kernel flattens the whole array.
        assert f"[{LOGITS.size}]" in str(jax.make_jaxpr(create_step())(LOGITS.astype(dtype)))
    assert_same_as_xla(create_step, LOGITS.astype(dtype))


@pytest.fixture
def kernel_inputs(set_tuning_table, monkeypatch):
    """The shape and dtype of the logits in each call of a kernel that takes every op."""
    set_tuning_table(create_table(backend="recording"))
    return register_recording_kernel(monkeypatch)


def compute_shifted(logits, **keywords):
    arrays = flatten_inputs(*cast_inputs(*shift_inputs(logits, LABELS)))
    return softmax_cross_entropy(*arrays, where=LABELS[:, 1:].ravel() > 60, z_loss=0.1, **keywords)


def compute_with_aux(logits, **keywords):
    loss, aux = compute_shifted(logits, return_aux=True, reduction="none", **keywords)
    return (loss * WEIGHTS.ravel()).sum(), (loss, aux)


def compute_curvature(loss, logits):
    def project_gradient(logits):
        value, gradient = jax.value_and_grad(loss)(logits)
        return (gradient * TEACHER).sum(dtype=jnp.float32), value

    return jax.grad(project_gradient, has_aux=True)(logits)


PROGRAMS = {
    "aux": lambda x, **keywords: jax.grad(compute_with_aux, has_aux=True)(x, **keywords),
    "weights": lambda x, **keywords: jax.grad(
        lambda x, weights: compute_shifted(x, weights=weights, **keywords), (0, 1)
    )(x, WEIGHTS.ravel()),
    "jvp": lambda x, **keywords: jax.jvp(
        functools.partial(compute_shifted, reduction="none", **keywords), (x,), (x,)
    ),
    "second order": lambda x, **keywords: compute_curvature(
        functools.partial(compute_shifted, **keywords), x
    ),
    "vmap": lambda x, **keywords: jax.vmap(jax.jit(jax.grad(functools.partial(compute_shifted, **keywords))))(
        jax.lax.optimization_barrier(jnp.stack([x, -x]))
    ),
    "divergence": lambda x, **keywords: jax.value_and_grad(
        lambda x, teacher: jaxloss.kl_divergence(
            x[:, :-1], jax.lax.stop_gradient(teacher.astype(jnp.float32)[:, :-1]), **keywords
        )
    )(x, jnp.asarray(TEACHER)),
    "soft targets": lambda x, **keywords: jax.value_and_grad(
        lambda x, targets: softmax_cross_entropy(x[:, :-1], targets[:, :-1], **keywords)
    )(x, jax.lax.optimization_barrier(jax.nn.softmax(TEACHER.astype(jnp.float32)))),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_results_are_those_of_the_slice(kernel_inputs, name):
    assert_same_as_xla(lambda **keywords: functools.partial(PROGRAMS[name], **keywords), LOGITS)
    assert {(shape[0] % 10, dtype) for shape, dtype in kernel_inputs} == {(0, "bfloat16")}


def test_an_invalid_label_in_a_slice_gives_nan(kernel_inputs):
    step = jax.value_and_grad(lambda *arrays: softmax_cross_entropy(*shift_inputs(*arrays)))
    with emulate_platform("cuda"):
        loss, gradient = jax.jit(step)(LOGITS, LABELS + 260 * (np.arange(5) == 1))
    assert kernel_inputs
    assert np.isnan(loss)
    assert np.isnan(gradient[:, 0]).all()
    assert not gradient[:, -1].any()


def test_train_weights_a_shifted_mean_by_its_own_tokens(kernel_inputs):
    mask = np.arange(5) <= np.array([[1], [4]])

    def compute_loss(params, batch):
        logits, labels, mask = batch
        logits = logits @ params.astype(logits.dtype)
        return softmax_cross_entropy(*shift_inputs(logits, labels), where=mask[:, 1:])

    data = TEACHER, LABELS, mask
    keywords = {"steps": 1, "learning_rate": 0, "batch_size": 1, "progress": False}
    params = jnp.eye(260)
    with emulate_platform("cuda"):
        result = jaxloss.train(compute_loss, params, data, validation=data, **keywords)
    assert set(kernel_inputs) == {((5, 260), "bfloat16")}
    assert_close(result.validation["loss"][0], compute_loss(params, data))


XLA_CALLS = {
    "a small slice": lambda x, y: softmax_cross_entropy(x[:, :3], y[:, :3]),
    "a strided slice": lambda x, y: softmax_cross_entropy(x[::2], y[::2]),
    "a slice of the classes": lambda x, y: softmax_cross_entropy(x[..., :-1], y),
    "a slice of a quotient": lambda x, y: softmax_cross_entropy(*shift_inputs(x / 2, y)),
    "a bias that is cast": lambda x, y: softmax_cross_entropy(
        x @ jnp.eye(260, dtype=x.dtype) + jax.lax.optimization_barrier(jnp.ones(260)).astype(x.dtype), y
    ),
    "one_hot": lambda x, y: softmax_cross_entropy(x, jax.nn.one_hot(y, x.shape[-1])),
    "a scaled teacher": lambda x, y: jaxloss.kl_divergence(x, x * 2),
    "different slices": lambda x, y: jaxloss.kl_divergence(x[:, 1:], x[:, :-1]),
    "logits that vmap repeats": lambda x, y: jax.vmap(softmax_cross_entropy, (None, 0))(x, jnp.stack([y, y])),
    "a float32 gradient": lambda x, y: compute_step(*cast_inputs(x, y)),
    "a cast outside jit": lambda x, y: jax.jit(softmax_cross_entropy)(*cast_inputs(x, y)),
    "a model that ends in tanh": lambda x, y: softmax_cross_entropy(jax.jit(jnp.tanh)(x), y),
}


@pytest.mark.parametrize("name", XLA_CALLS)
def test_a_kernel_is_not_given_an_array_that_xla_would_fuse(kernel_inputs, name):
    jax.jit(XLA_CALLS[name]).trace(LOGITS, LABELS).lower(lowering_platforms=("cuda",))
    assert not kernel_inputs
