"""The CTC kernel: its results against float64, its selection, and its compilation for GPUs."""

import functools
import math
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from jax import lax
from reference import assert_close, to_float64

import jaxloss as jl
from jaxloss._backends.interface import CallSpec
from jaxloss._backends.mosaic_gpu import hardware, launch
from jaxloss._backends.mosaic_gpu.ctc import kernel
from jaxloss._backends.mosaic_gpu.ctc.backend import CtcKernelBackend
from jaxloss._backends.mosaic_gpu.ctc.steps import KernelSteps
from jaxloss._backends.mosaic_gpu.ctc.tiling import MAX_LABEL_COUNT
from jaxloss._backends.tuning import GpuSpec, TuningEntry
from jaxloss._ops import ctc, ctc_lattice, selection

pytestmark = pytest.mark.extended
ctc_with_kernel = functools.partial(jl.ctc, implementation="mosaic")


def create_batch(batch_shape, frame_count, label_count, class_count):
    rng = np.random.default_rng(0)
    logits = np.float32(2 * rng.normal(size=(*batch_shape, frame_count, class_count)))
    return logits, rng.integers(1, class_count, (*batch_shape, label_count), np.int32)


def compute_losses_and_gradient(loss, logits, labels, **keywords):
    def compute_sum(logits):
        losses = loss(logits, labels, reduction="none", **keywords)
        return losses.sum(), losses

    gradient, losses = jax.jit(jax.grad(compute_sum, has_aux=True))(logits)
    return np.asarray(losses), np.asarray(gradient)


def compute_in_float64(logits, labels, **keywords):
    """From the scan, which tests/losses/test_ctc.py compares with independent references."""
    with jax.enable_x64(True):
        return compute_losses_and_gradient(jl.ctc, to_float64(logits), labels, **keywords)


@pytest.fixture
def set_tuning_entry(monkeypatch):
    """Trace as on an H100 whose table lists `ctc` in float32. Small groups compile faster."""

    def set_entry(max_group_size):
        config = (("max_group_size", max_group_size),)
        entry = TuningEntry("ctc", False, "float32", ("labels",), 1, None, 1, "ctc_kernel", config)
        for module in (ctc, selection):
            monkeypatch.setattr(module, "get_default_gpu", lambda: GpuSpec(tuning_table=(entry,)))
        jax.clear_caches()

    yield set_entry
    jax.clear_caches()


@pytest.mark.usefixtures("mosaic", "unoptimized")
def test_lengths_masks_and_extreme_logits(set_tuning_entry):
    set_tuning_entry(4)
    logits, labels = create_batch((11,), 11, 4, 5)
    labels -= 1  # The blank is the last class.
    lengths = np.array([11, 8, 9, 0, 0, 4, 3, 3, 2, 5, 5])
    label_lengths = np.array([4, 3, 0, 0, 1, 3, 1, 1, 1, 2, 2])
    no_frames, too_many_repeats, tiny, infinite, impossible, masked, invalid = range(4, 11)
    labels[0], labels[too_many_repeats], labels[tiny : impossible + 1] = [2, 2, 1, 2], 1, 0
    logits[tiny : impossible + 1] = -np.inf
    logits[tiny, :, 0], logits[tiny, :, -1], logits[impossible, :, 1] = 18, 0, 0
    logits[infinite, :3, [-1, 0, 1]] = [[0, 0, -np.inf], [0, np.inf, 0], [-np.inf, 0, 0]]
    logits[masked], logits[invalid, 1, 2] = np.nan, np.nan
    logits[np.arange(11) >= lengths[:, None]], labels[np.arange(4) >= label_lengths[:, None]] = np.nan, -100
    keywords = {"lengths": lengths, "label_lengths": label_lengths, "where": np.arange(11) != masked}

    losses, gradient = compute_losses_and_gradient(ctc_with_kernel, logits, labels, blank=-1, **keywords)
    expected_losses, expected_gradient = compute_in_float64(logits, labels, blank=-1, **keywords)
    assert_close(losses[:invalid], expected_losses[:invalid])
    assert_close(gradient[:invalid], expected_gradient[:invalid], atol=3e-7)
    assert_close(losses[tiny], 1.523e-8)
    assert_close(gradient[tiny], expected_gradient[tiny], atol=1e-13)
    assert np.isposinf(losses[[no_frames, too_many_repeats, impossible]]).all()
    assert not gradient[[no_frames, too_many_repeats, impossible, masked]].any()
    assert np.isnan(losses[invalid])
    assert np.isnan(gradient[invalid]).any()


@pytest.mark.usefixtures("mosaic", "unoptimized")
def test_several_tiles_and_more_classes_than_indices(set_tuning_entry):
    set_tuning_entry(1)
    logits, labels = create_batch((2,), 25, 256, 400)
    labels[:, :12] = [7, 7, 7, 7, 8, 8, 9, 7, 7, 8, 8, 8]  # a repeat at each tile's boundary
    keywords = {"lengths": np.array([25, 4]), "label_lengths": np.array([14, 2])}
    losses, gradient = compute_losses_and_gradient(ctc_with_kernel, logits, labels, **keywords)
    assert_close(losses, reference.ctc(to_float64(logits), labels, **keywords), rtol=1e-6)
    assert_close(gradient, compute_in_float64(logits, labels, **keywords)[1], atol=1e-6)


@pytest.mark.usefixtures("mosaic", "unoptimized")
def test_every_thread_holds_a_label():
    logits, labels = create_batch((), 136, 127, 300)
    logits = jnp.asarray(logits, jnp.bfloat16)
    assert_close(ctc_with_kernel(logits, labels), reference.ctc(to_float64(logits), labels), rtol=1e-6)


@pytest.mark.usefixtures("mosaic")
def test_no_frames():
    assert ctc_with_kernel(np.zeros((2, 0, 3), np.float32), np.zeros((2, 0), int)) == 0


@pytest.mark.usefixtures("mosaic", "unoptimized")
def test_checkpoint_vmap_shard_map_and_second_derivatives(set_tuning_entry):
    set_tuning_entry(1)
    logits, labels = create_batch((2, 1), 4, 2, 4)
    labels, mesh = labels[0], jax.make_mesh((1,), ("data",), (jax.sharding.AxisType.Auto,))

    @jax.checkpoint
    @jax.shard_map(mesh=mesh, in_specs=(jax.P(None, "data"), jax.P("data")), out_specs=jax.P())
    def sum_losses(logits, labels):
        return lax.psum(jax.vmap(ctc_with_kernel, (0, None))(logits, labels).sum(), "data")

    @jax.jit
    def compute_derivatives(logits):
        gradient = jax.grad(functools.partial(ctc_with_kernel, labels=labels))
        return jax.value_and_grad(sum_losses)(logits, labels), jax.jvp(gradient, (logits[0],), (logits[1],))[
            1
        ]

    (value, gradient), hessian_product = compute_derivatives(logits)
    points = np.concatenate([logits, [logits[0] + step * to_float64(logits[1]) for step in (1e-5, -1e-5)]])
    losses, gradients = compute_in_float64(points, np.stack([labels] * 4))
    assert_close(value, losses[:2].sum())
    assert_close(gradient, gradients[:2], atol=1e-6)
    assert_close(hessian_product, (gradients[2] - gradients[3]) / 2e-5, atol=1e-5)


class KernelStepsOnArrays(KernelSteps):
    shift_tiles = ctc_lattice.ScanSteps.shift_tiles


def run_kernel_steps_in_scan(inputs, group_size, needs_grad):
    """Replaces `run_kernel` for one tile, whose indices are in order."""
    steps = KernelStepsOnArrays([inputs.is_repeat != 0], None)
    log_likelihood, posteriors = ctc_lattice.sum_over_alignments(
        inputs.log_probs.swapaxes(0, 1), steps, inputs.label_counts
    )
    return log_likelihood, posteriors.swapaxes(0, 1) if needs_grad else None


def add_ulp_error(function, ulp_count):
    def apply_function(values):
        with jax.enable_x64(True):
            rounded = function(values.astype(np.float64)).astype(np.float32)
        biased = lax.bitcast_convert_type(lax.bitcast_convert_type(rounded, np.int32) + ulp_count, np.float32)
        return jnp.where(rounded > 1e-37, biased, 0)

    return apply_function


@functools.cache
def create_long_sequence():
    arrays = create_batch((), 30_000, 127, 29)
    return arrays, compute_in_float64(*arrays)


def check_long_sequence():
    arrays, (expected_loss, expected_gradient) = create_long_sequence()
    loss, gradient = compute_losses_and_gradient(ctc_with_kernel, *arrays)
    assert_close(loss, expected_loss, rtol=1e-7)
    assert_close(gradient, expected_gradient, rtol=0, atol=5e-6)


@pytest.mark.parametrize("sign", [1, -1])
def test_30000_frames_with_the_instructions_at_their_error_limits(monkeypatch, sign):
    monkeypatch.setattr(hardware, "exp2", add_ulp_error(jnp.exp2, 2 * sign))
    monkeypatch.setattr(hardware, "reciprocal", add_ulp_error(jnp.reciprocal, sign))
    monkeypatch.setattr(kernel, "run_kernel", run_kernel_steps_in_scan)
    monkeypatch.setattr(launch, "require_cuda", lambda array: array)
    jax.clear_caches()
    try:
        check_long_sequence()
    finally:
        jax.clear_caches()


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="the interpreter is too slow")
@pytest.mark.usefixtures("mosaic")
def test_30000_frames_on_a_gpu():
    check_long_sequence()


def test_the_error_has_the_reason_of_the_ctc_kernel():
    specs = jax.ShapeDtypeStruct((1, 4, 3), "float32"), jax.ShapeDtypeStruct((1, 2048), "int32")
    with pytest.raises(ValueError, match="at most 2047 labels"):
        jax.eval_shape(ctc_with_kernel, *specs)


def test_a_tuning_entry_selects_the_kernel_only_for_cuda(set_tuning_entry):
    def lower_step(platform, **keywords):
        step = jax.jit(jax.grad(functools.partial(jl.ctc, **keywords)))
        return step.trace(*create_batch((2,), 6, 2, 4)).lower(lowering_platforms=(platform,)).as_text()

    set_tuning_entry(1)
    assert "mosaic_gpu" in lower_step("cuda")
    assert "mosaic_gpu" not in lower_step("cpu")
    with pytest.raises(ValueError, match="needs an NVIDIA GPU"):
        lower_step("cpu", implementation="mosaic")


def create_call_spec(label_count=200, dtype="float32", frame_count=1000):
    shape, dtype = (8, frame_count, 1 + label_count), np.dtype(dtype)
    return CallSpec(shape, dtype, dtype, -1, frozenset({"labels"}), False, True, False, True, GpuSpec())


@pytest.mark.parametrize(
    ("call_spec", "capability", "reason"),
    [
        (create_call_spec(dtype="float64"), 9.0, "not float64"),
        (create_call_spec(MAX_LABEL_COUNT + 1), 9.0, "at most 2047 labels a sequence, not 2048"),
        (create_call_spec(frame_count=jax.export.symbolic_shape("frames")[0]), 9.0, "must be static"),
        (create_call_spec(), 7.5, "compute capability 8.0"),
    ],
)
def test_unsupported_calls(call_spec, capability, reason):
    call_spec = call_spec._replace(gpu=GpuSpec(capability))
    assert reason in CtcKernelBackend(call_spec.gpu, None).find_unsupported_reason(ctc.CTC, call_spec)
    with pytest.raises(launch.UnsupportedError):
        selection.select_backend(ctc.CTC, call_spec, "mosaic")


@pytest.mark.parametrize(("label_count", "sizes"), [(127, [8, 4, 16, 2]), (300, [5, 4, 2]), (2047, [1])])
def test_candidate_configs_are_distinct(label_count, sizes):
    configs = CtcKernelBackend(GpuSpec(), None).list_configs(ctc.CTC, create_call_spec(label_count))
    assert configs == [{"max_group_size": size} for size in sizes]


def compile_for_gpu(gpu, function, *arguments):
    """Return Mosaic's output and the optimized HLO, for arguments given as (shape, dtype)."""
    from benchmarks import gpu_specs, sass

    sharding, texts = gpu_specs.create_aot_sharding(gpu_specs.GPU_SPECS[gpu]), []
    with gpu_specs.use_default_gpu(gpu):
        traced = jax.jit(function).trace(
            *(jax.ShapeDtypeStruct(*spec, sharding=sharding) for spec in arguments)
        )
        dump = sass.capture_compiler_output(lambda: texts.append(traced.lower().compile().as_text()))
    return dump, texts[0]


def compile_and_check(gpu, architecture, function, *arguments):
    """Mosaic assembles for the first architecture that a process requests, so this starts a process."""
    pytest.importorskip("jax_plugins.xla_cuda13")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        dump, text = executor.submit(compile_for_gpu, gpu, function, *arguments).result()
    assert re.findall(r"for 'sm_(\d+)", dump) == [str(architecture)]
    assert set(re.findall(r"(\d+) bytes spill", dump)) == {"0"}
    return text


def compute_value_and_gradient(logits, labels):
    return jax.value_and_grad(ctc_with_kernel)(logits, labels)


def test_the_loss_compiles_to_one_launch_and_three_passes():
    shape = 64, 1000, 5000
    text = compile_and_check(
        "H100", 90, compute_value_and_gradient, (shape, "bfloat16"), ((64, 200), "int32")
    )
    from benchmarks.hlo import _count_traffic_bytes

    assert text.count('custom_call_target="mosaic_gpu') == 1
    assert " while(" not in text
    assert _count_traffic_bytes(text, math.prod(shape)) == 3 * 2 * math.prod(shape)


def launch_kernel(*inputs):
    return kernel.run_kernel(kernel.KernelInputs(*inputs), group_size=1, needs_grad=True)[0]


@pytest.mark.parametrize(("gpu", "architecture"), [("A100", 80), ("B200", 100)])
def test_other_gpus(gpu, architecture):
    arguments = ((2, 8, 128), "float32"), ((2, 128), "int32"), ((2,), "int32"), ((2,), "int32")
    assert "mosaic_gpu" in compile_and_check(gpu, architecture, launch_kernel, *arguments)
