"""Sharded inputs, on four devices: `JAX_NUM_CPU_DEVICES=4 pytest tests/sharded`."""

import functools
import math
import re
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import CASES
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from platforms import emulate_platform
from reference import assert_close

import jaxloss
from jaxloss import linear_cross_entropy, softmax_cross_entropy

BATCH_SIZE, SEQUENCE_LENGTH, FEATURE_COUNT, CLASS_COUNT = 4, 18, 10, 1036
OPTIONS = {
    "label_smoothing": 0.1,
    "z_loss": 0.01,
    "softcap": 5.0,
    "class_weights": np.arange(CLASS_COUNT) % 3 + 1,
}
rng = np.random.default_rng(0)
HIDDEN, KERNEL, BIAS = (
    rng.normal(size=shape).astype(np.float32)
    for shape in [(BATCH_SIZE, SEQUENCE_LENGTH, FEATURE_COUNT), (FEATURE_COUNT, CLASS_COUNT), CLASS_COUNT]
)
# The first shard has far fewer unmasked tokens than the last, so their loops differ in trip count.
MASK = rng.random((BATCH_SIZE, SEQUENCE_LENGTH)) < np.linspace(0.1, 1, BATCH_SIZE)[:, None]
LABELS = np.where(MASK, rng.integers(0, CLASS_COUNT, MASK.shape), -100)


def make_mesh(*axis_types):
    return jax.make_mesh((2, 2), ("data", "model"), axis_types=axis_types * (2 // len(axis_types)))


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=str)
def mesh(request):
    return make_mesh(request.param)


def shard_arrays(mesh, arrays, specs):
    return [
        jax.device_put(array, NamedSharding(mesh, spec)) for array, spec in zip(arrays, specs, strict=True)
    ]


def assert_trees_close(actual, expected):
    jax.tree.map(lambda a, b: assert_close(a, b, 1e-4, 1e-5 * abs(np.asarray(b)).max()), actual, expected)


class Collective(NamedTuple):
    opcode: str
    shape: tuple
    in_loop: bool


def find_collectives(program):
    collectives = []
    for computation in program.as_text().split("\n\n"):
        pattern = r"= (.*?) (all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("
        for types, opcode in re.findall(pattern, computation):
            for sizes in re.findall(r"\[([\d,]*)\]", types):
                shape = tuple(int(size) for size in sizes.split(",") if size)
                collectives.append(Collective(opcode, shape, not computation.lstrip().startswith("ENTRY")))
    return collectives


def compute_linear_loss(hidden, kernel, bias, labels, reduction="mean", **keywords):
    loss, aux = linear_cross_entropy(
        hidden,
        kernel,
        labels,
        bias=bias,
        where=labels != -100,
        reduction=reduction,
        return_aux=True,
        chunk_size=4,
        **OPTIONS,
        **keywords,
    )
    return jnp.sin(loss).sum() if reduction == "none" else loss, aux


def make_linear_step(reduction):
    return jax.jit(
        jax.value_and_grad(
            functools.partial(compute_linear_loss, reduction=reduction), (0, 1, 2), has_aux=True
        )
    )


@functools.cache
def run_on_one_device(reduction):
    return make_linear_step(reduction)(HIDDEN, KERNEL, BIAS, LABELS)


LAYOUTS = {
    "tokens": (P("data"), P()),
    "batch and length": (P("data", "model"), P()),
    "fsdp": (P("data"), P("data")),
    "fsdp over classes": (P("data"), P(None, "data")),
    "classes": (P(), P(None, "model")),
    "tokens and classes": (P("data"), P(None, "model")),
    "fsdp and classes": (P("data"), P("data", "model")),
}


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_linear_values_and_collectives(mesh, layout, reduction):
    token_spec, kernel_spec = LAYOUTS[layout]
    has_sharded_classes = "model" in kernel_spec
    arguments = shard_arrays(
        mesh,
        [HIDDEN, KERNEL, BIAS, LABELS],
        [token_spec, kernel_spec, P("model") if has_sharded_classes else P(), token_spec],
    )
    with jax.set_mesh(mesh):
        program = make_linear_step(reduction).lower(*arguments).compile()
        result = program(*arguments)
    assert_trees_close(result, run_on_one_device(reduction))

    collectives = find_collectives(program)
    local_kernel_size = FEATURE_COUNT * CLASS_COUNT // (2 if has_sharded_classes else 1)
    for collective in collectives:
        assert collective.opcode == "all-reduce" or (
            collective.opcode == "all-gather"
            and "fsdp" in layout
            and math.prod(collective.shape) == local_kernel_size
        )
        assert not collective.in_loop or (has_sharded_classes and math.prod(collective.shape) <= 4)
        assert not (has_sharded_classes and CLASS_COUNT in collective.shape)
    reductions = [
        collective
        for collective in collectives
        if collective.opcode == "all-reduce" and math.prod(collective.shape) == local_kernel_size
    ]
    assert len(reductions) == (0 if token_spec == P() else 1)


def test_linear_with_no_mesh_in_context_and_a_tied_kernel(mesh):
    def compute_tied_loss(hidden, embedding, bias, labels):
        return compute_linear_loss(hidden, embedding.T, bias, labels)[0]

    arguments = shard_arrays(
        mesh, [HIDDEN, KERNEL.T, BIAS, LABELS], [P("data"), P("model"), P("model"), P("data")]
    )
    (loss, _), gradients = run_on_one_device("mean")
    assert_trees_close(compute_linear_loss(arguments[0], arguments[1].T, *arguments[2:])[0], loss)
    with jax.set_mesh(mesh):
        assert_trees_close(jax.jit(jax.grad(compute_tied_loss, 1))(*arguments), gradients[1].T)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_linear_higher_derivatives(mesh, reduction):
    def differentiate(hidden, kernel, bias, labels):
        def compute_loss(kernel):
            return compute_linear_loss(hidden, kernel, bias, labels, reduction)[0]

        return jax.jvp(compute_loss, (kernel,), (kernel,)), jax.jvp(
            jax.grad(compute_loss), (kernel,), (kernel,)
        )

    arrays = HIDDEN, KERNEL, BIAS, LABELS
    arguments = shard_arrays(mesh, arrays, [P("data"), P("data", "model"), P("model"), P("data")])
    with jax.set_mesh(mesh):
        actual = jax.jit(differentiate)(*arguments)
    assert_trees_close(actual, jax.jit(differentiate)(*arrays))


@pytest.mark.parametrize("reduction", ["sum", "none"])
@pytest.mark.parametrize("layout", ["tokens", "fsdp", "tokens and classes"])
def test_linear_inside_shard_map(mesh, layout, reduction):
    token_spec, kernel_spec = LAYOUTS[layout]
    manual_axes = {"data"} if "model" in kernel_spec else {"data", "model"}

    @functools.partial(
        jax.shard_map,
        in_specs=(token_spec, P(*kernel_spec[:1]), P(), token_spec),
        out_specs=P(),
        axis_names=manual_axes,
    )
    def compute_loss(hidden, kernel, bias, labels):
        if layout == "fsdp":
            kernel = jax.lax.all_gather(kernel, "data", tiled=True)
        return jax.lax.psum(compute_linear_loss(hidden, kernel, bias, labels, reduction)[0], "data")

    arguments = shard_arrays(
        mesh, [HIDDEN, KERNEL, BIAS, LABELS], [token_spec, kernel_spec, P(*kernel_spec[1:]), token_spec]
    )
    with jax.set_mesh(mesh):
        program = jax.jit(jax.value_and_grad(compute_loss, (0, 1, 2))).lower(*arguments).compile()
        result = program(*arguments)
    (value, _), gradients = run_on_one_device(reduction)
    assert_trees_close(result, (value, gradients))
    for collective in find_collectives(program):
        assert not collective.in_loop or math.prod(collective.shape) <= 4 * FEATURE_COUNT
        assert collective.opcode == "all-reduce" or layout == "fsdp"


def test_linear_on_a_mesh_of_both_axis_types():
    mesh = make_mesh(AxisType.Explicit, AxisType.Auto)
    arguments = shard_arrays(
        mesh, [HIDDEN, KERNEL, BIAS, LABELS], [P("data"), P(None, "model"), P("model"), P("data")]
    )
    with jax.set_mesh(mesh):
        result = make_linear_step("mean")(*arguments)
    assert_trees_close(result, run_on_one_device("mean"))


def call_with_shifted_labels(loss, hidden, kernel, labels):
    targets = labels[:, 1:]
    return loss(hidden[:, :-1], kernel, targets, where=targets != -100)


def compute_unfused_loss(hidden, kernel, labels, **keywords):
    return softmax_cross_entropy(hidden @ kernel, labels, **keywords)


def make_sliced_call(row_count=None, class_count=None):
    def call_with_slices(loss, hidden, kernel, labels):
        results, aux = loss(
            hidden[:row_count], kernel[:, :class_count], abs(labels[:row_count]) % 11, return_aux=True
        )
        return results + aux.predictions.max()

    return call_with_slices


def make_small_operands(length=8, class_count=12):
    """Every logit is negative, so that a padded class of zeros would be the argmax."""
    rng = np.random.default_rng(0)
    hidden, kernel = (np.float32(abs(rng.normal(size=shape))) for shape in [(4, length, 8), (8, class_count)])
    return hidden, -kernel, np.where(rng.random((4, length)) < 0.2, -100, rng.integers(0, 11, (4, length)))


@pytest.mark.parametrize(
    ("call", "token_spec", "kernel_spec"),
    [
        (call_with_shifted_labels, P(None, "all"), P()),
        (make_sliced_call(row_count=3), P("all"), P()),
        (make_sliced_call(class_count=11), P(), P(None, "all")),
    ],
    ids=["a shifted sequence", "a sliced batch", "a sliced vocabulary"],
)
def test_linear_on_uneven_shards(call, token_spec, kernel_spec):
    mesh = jax.make_mesh((4,), ("all",), axis_types=(AxisType.Auto,))
    arguments = shard_arrays(mesh, make_small_operands(), [token_spec, kernel_spec, token_spec])
    step, expected = (
        jax.value_and_grad(functools.partial(call, f), (0, 1))
        for f in (linear_cross_entropy, compute_unfused_loss)
    )
    program = jax.jit(step).lower(*arguments).compile()
    assert_trees_close(program(*arguments), jax.jit(expected)(*make_small_operands()))
    assert {collective.opcode for collective in find_collectives(program)} <= {
        "all-reduce",
        "collective-permute",
    }


def test_linear_where_only_a_constraint_names_the_mesh():
    mesh = make_mesh(AxisType.Auto)

    def compute_constrained_loss(hidden, kernel, labels):
        shardings = NamedSharding(mesh, P("model")), NamedSharding(mesh, P(None, "data"))
        return make_sliced_call()(
            linear_cross_entropy, *jax.lax.with_sharding_constraint((hidden, kernel), shardings), labels
        )

    expected = jax.value_and_grad(functools.partial(make_sliced_call(), compute_unfused_loss), (0, 1))(
        *make_small_operands()
    )
    assert_trees_close(
        jax.jit(jax.value_and_grad(compute_constrained_loss, (0, 1)))(*make_small_operands()), expected
    )


def test_an_odd_vocabulary_is_never_gathered():
    mesh = jax.make_mesh((4,), ("all",), axis_types=(AxisType.Auto,))
    call, arrays = make_sliced_call(class_count=50_257), make_small_operands(class_count=50_260)
    step, expected = (
        jax.value_and_grad(functools.partial(call, f), (0, 1))
        for f in (linear_cross_entropy, compute_unfused_loss)
    )
    arguments = shard_arrays(mesh, arrays, [P(), P(None, "all"), P()])
    program = jax.jit(step).lower(*arguments).compile()
    assert_trees_close(program(*arguments), jax.jit(expected)(*arrays))
    assert max(math.prod(collective.shape) for collective in find_collectives(program)) <= arrays[0].size


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_vmap_of_linear_over_a_sharded_batch(mesh, reduction):
    def differentiate(loss, hidden, kernel, labels):
        def compute_example_loss(hidden, kernel, labels):
            return jnp.sin(loss(hidden, kernel, labels, where=labels != -100, reduction=reduction)).sum()

        vmap_examples = functools.partial(jax.vmap, in_axes=(0, None, 0))
        batch_step = jax.value_and_grad(
            lambda *operands: vmap_examples(compute_example_loss)(*operands).sum(), (0, 1)
        )
        return batch_step(hidden, kernel, labels), vmap_examples(jax.grad(compute_example_loss, (0, 1)))(
            hidden, kernel, labels
        )

    arguments = shard_arrays(mesh, make_small_operands(), [P("data"), P(None, "model"), P("data")])
    with jax.set_mesh(mesh):
        actual = jax.jit(functools.partial(differentiate, linear_cross_entropy))(*arguments)
    assert_trees_close(
        actual, jax.jit(functools.partial(differentiate, compute_unfused_loss))(*make_small_operands())
    )


def test_shared_logits_with_sharded_labels_inside_shard_map(mesh):
    logits, labels = np.float32(rng.normal(size=(64, 300))), rng.integers(0, 300, 128)

    @functools.partial(jax.shard_map, in_specs=(P(), P("data")), out_specs=P())
    def compute_loss(logits, labels):
        return jax.lax.pmean(softmax_cross_entropy(logits, labels), "data")

    with jax.set_mesh(mesh):
        actual = jax.jit(jax.value_and_grad(compute_loss))(
            *shard_arrays(mesh, [logits, labels], [P(), P("data")])
        )
    expected = jax.value_and_grad(lambda x: softmax_cross_entropy(jnp.tile(x, (2, 1)), labels))(logits)
    assert_trees_close(actual, expected)


def test_a_tpu_gets_no_partitioning_callback():
    mesh = make_mesh(AxisType.Auto)
    arguments = shard_arrays(
        mesh, [HIDDEN, KERNEL, BIAS, LABELS], [P("data"), P(None, "model"), P("model"), P("data")]
    )
    traced = make_linear_step("mean").trace(*arguments)
    assert "CustomSPMDPartitioning" in traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "CustomSPMDPartitioning" not in traced.lower(lowering_platforms=("tpu",)).as_text()

    # Run the program for a TPU on the current devices.
    expected = run_on_one_device("mean")
    with emulate_platform("tpu"):
        lowered = make_linear_step("mean").lower(*arguments)
    assert "CustomSPMDPartitioning" not in lowered.as_text()
    assert_trees_close(lowered.compile()(*arguments), expected)
    assert not any(CLASS_COUNT in collective.shape for collective in find_collectives(lowered.compile()))


@pytest.mark.parametrize("name", ["softmax_cross_entropy", "sigmoid_cross_entropy", "linear_cross_entropy"])
def test_unsharded_input_uses_the_tuned_backend_with_several_devices(name, monkeypatch):
    case = next(case for case in CASES if case.name == name)

    def list_operations():
        jax.clear_caches()
        text = jax.jit(jax.value_and_grad(case)).lower(*case.make_data((5000,))).compile().as_text()
        return sorted(re.findall(r"= (\w+\[[\d,]*\])\S* (fusion|while|conditional|dot|custom-call)\(", text))

    multi_device_operations = list_operations()
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    assert multi_device_operations == list_operations()
    jax.clear_caches()


def test_input_that_only_jit_shards_is_not_gathered():
    mesh = make_mesh(AxisType.Auto)
    shardings = NamedSharding(mesh, P("data", None, "model")), NamedSharding(mesh, P("data"))
    step = jax.value_and_grad(compute_logits_loss, has_aux=True)
    program = jax.jit(step, in_shardings=shardings).lower(HIDDEN @ KERNEL, LABELS).compile()
    assert_trees_close(program(HIDDEN @ KERNEL, LABELS), jax.jit(step)(HIDDEN @ KERNEL, LABELS))
    assert all(math.prod(collective.shape) <= LABELS.size for collective in find_collectives(program))


def test_a_custom_row_op_accepts_sharded_classes(mesh):
    case = replace(
        next(case for case in CASES if case.name == "linear_brier"),
        class_count=1036 if mesh.explicit_axes else 1037,
    )
    data = case.make_data((4, 6))

    def step(data, parameters, apply_sharding=lambda array, _: array):
        def compute_loss(first, parameters):
            sharded = {
                name: apply_sharding(array, P(*[None] * (array.ndim - 1), "model"))
                for name, array in parameters.items()
            }
            return case(first, data[1], **sharded)

        return jax.value_and_grad(compute_loss, (0, 1))(data[0], parameters)

    apply_sharding = jax.sharding.reshard if mesh.explicit_axes else jax.lax.with_sharding_constraint
    with jax.set_mesh(mesh):
        actual = jax.jit(functools.partial(step, apply_sharding=apply_sharding))(
            shard_arrays(mesh, data, [P("data")] * 2), case.parameters
        )
    assert_trees_close(actual, jax.jit(step)(data, case.parameters))


def compute_logits_loss(logits, labels, **keywords):
    return softmax_cross_entropy(logits, labels, where=labels != -100, return_aux=True, **OPTIONS, **keywords)


@pytest.mark.parametrize("spec", [P("data"), P(None, None, "model"), P("data", None, "model")], ids=str)
def test_softmax_values_and_collectives(mesh, spec):
    step = jax.jit(jax.value_and_grad(compute_logits_loss, has_aux=True))
    arguments = shard_arrays(mesh, [HIDDEN @ KERNEL, LABELS], [spec, P(*spec[:2])])
    with jax.set_mesh(mesh):
        program = step.lower(*arguments).compile()
        result = program(*arguments)
    assert_trees_close(result, step(HIDDEN @ KERNEL, LABELS))
    assert find_collectives(program)
    for collective in find_collectives(program):
        assert collective.opcode == "all-reduce"
        assert math.prod(collective.shape) <= LABELS.size


@pytest.mark.parametrize("case", [case for case in CASES if not case.is_mosaic], ids=str)
def test_every_loss_sharded_and_inside_shard_map(case):
    arrays = [*case.make_data((4, 6)), np.arange(24).reshape(4, 6) % 5 > 0]

    def compute_loss(*arrays):
        return case(*arrays[:-1], **case.filter_keywords(where=arrays[-1]))

    def compute_with_shard_map(*arrays):
        return jax.shard_map(
            lambda *shards: compute_loss(*shards)[None], in_specs=P("data"), out_specs=P("data")
        )(*arrays).sum()

    def compute_with_vmap(*arrays):
        return jax.vmap(compute_loss)(*(array.reshape(2, 2, *array.shape[1:]) for array in arrays)).sum()

    def differentiate(functions, arrays):
        return jax.jit(lambda *operands: [jax.value_and_grad(function)(*operands) for function in functions])(
            *arrays
        )

    expected = differentiate([compute_loss, compute_with_vmap], arrays)
    for mesh in map(make_mesh, (AxisType.Auto, AxisType.Explicit)):
        with jax.set_mesh(mesh):
            results = differentiate(
                [compute_loss, compute_with_shard_map], shard_arrays(mesh, arrays, [P("data")] * len(arrays))
            )
        assert_trees_close(results, expected)


@pytest.mark.parametrize(
    "loss", [jaxloss.cross_entropy, jaxloss.hinge, jaxloss.zero_one, jaxloss.kl_divergence]
)
def test_other_class_losses_with_sharded_classes(mesh, loss):
    first = np.asarray(jax.nn.softmax(HIDDEN))
    second = HIDDEN[::-1] if loss is jaxloss.kl_divergence else LABELS % FEATURE_COUNT
    spec = P("data", None, "model")
    arguments = shard_arrays(mesh, [first, second], [spec, P(*spec[: second.ndim])])
    with jax.set_mesh(mesh):
        result = jax.jit(jax.value_and_grad(loss))(*arguments)
    assert_trees_close(result, jax.value_and_grad(loss)(first, second))


def test_an_invalid_sharded_label_raises(mesh):
    with pytest.raises(ValueError, match="where=labels != -100"):
        softmax_cross_entropy(
            *shard_arrays(mesh, [HIDDEN @ KERNEL, LABELS], [P("data", None, "model"), P("data")])
        )


@pytest.mark.parametrize("batch_size", [None, 6])
def test_train_on_sharded_data(mesh, batch_size):
    def compute_loss_curve(data):
        def loss_fn(w, batch):
            return jaxloss.mse((batch[0] * w).sum(1), batch[1])

        keywords = {"epochs": 3, "learning_rate": 0.1, "batch_size": batch_size, "key": jax.random.key(0)}
        return jaxloss.train(loss_fn, np.zeros(FEATURE_COUNT), tuple(data), **keywords).losses

    data = HIDDEN[0, :16], HIDDEN[1, :16, 0]
    with jax.set_mesh(mesh):
        losses = compute_loss_curve(shard_arrays(mesh, data, [P("data")] * 2))
    assert_close(losses, compute_loss_curve(data))


def test_the_ctc_kernel_gets_only_its_devices_sequences():
    mesh, arrays = make_mesh(AxisType.Explicit), (np.zeros((6, 5, 7), np.float32), np.ones((6, 2), np.int32))
    step = jax.jit(jax.grad(functools.partial(jaxloss.ctc, implementation="mosaic")))
    with jax.set_mesh(mesh):
        lowered = step.trace(*shard_arrays(mesh, arrays, [P("data")] * 2)).lower(lowering_platforms=("cuda",))
    assert re.findall(r"mosaic_gpu.*: \(tensor<(\d+)x", lowered.as_text()) == ["3"]


def test_mosaic_accepts_sharded_rows_and_rejects_sharded_classes():
    mesh = make_mesh(AxisType.Explicit)

    def lower_step(spec):
        step = jax.jit(jax.grad(lambda *operands: compute_logits_loss(*operands, implementation="mosaic")[0]))
        arguments = shard_arrays(mesh, [HIDDEN @ KERNEL, LABELS], [spec, P("data")])
        with jax.set_mesh(mesh):
            return step.trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()

    assert re.search(rf"mosaic_gpu.*tensor<{LABELS.size * CLASS_COUNT // 2}xf32>", lower_step(P("data")))
    with pytest.raises(ValueError, match="whole rows"):
        lower_step(P("data", None, "model"))
