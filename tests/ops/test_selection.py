"""Which backend `select_backend` selects, and that only the speed depends on it."""

import functools
import re

import extensions
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from kernels import create_linear_table, create_table
from reference import assert_close

import jaxloss
from jaxloss._backends.gpu import GpuBackend
from jaxloss._backends.tuning import get_default_gpu, load_packaged_tables
from jaxloss._backends.xla import XlaBackend
from jaxloss._ops import logits_evaluator

pytestmark = pytest.mark.usefixtures("unoptimized")
requires_one_device = pytest.mark.skipif(jax.device_count() > 1, reason="needs one device")
ROW_COUNT, CLASS_COUNT = 2711, 50257
HOPPER_TABLE = load_packaged_tables()["9.0"]


def has_kernel(function, *arguments):
    return "mosaic_gpu" in jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()


def create_spec(*shape, dtype="bfloat16"):
    return jax.ShapeDtypeStruct(shape, dtype)


LOGITS, LABELS = create_spec(ROW_COUNT, CLASS_COUNT), create_spec(ROW_COUNT, dtype="int32")


@requires_one_device
@pytest.mark.parametrize(
    ("logits", "targets", "keywords", "expected"),
    [
        (LOGITS, LABELS, {}, True),
        (LOGITS, LABELS, {"implementation": "xla"}, False),
        (LOGITS, LABELS, {"softcap": 30}, False),
        (create_spec(2**18, 1000), create_spec(2**18, dtype="int32"), {}, False),
        (create_spec(2, CLASS_COUNT), create_spec(2, dtype="int32"), {}, False),
        (LOGITS, LOGITS, {}, False),
        (create_spec(CLASS_COUNT, CLASS_COUNT), create_spec(CLASS_COUNT, dtype="int32"), {"axis": 0}, False),
        (create_spec(ROW_COUNT, CLASS_COUNT, dtype="float8_e4m3fn"), LABELS, {}, False),
        (create_spec(ROW_COUNT, CLASS_COUNT, dtype="float32"), LABELS, {}, False),
    ],
    ids=["large", "xla", "softcap", "narrow", "few rows", "soft", "axis", "float8", "float32"],
)
def test_auto_follows_the_hopper_table(set_tuning_table, logits, targets, keywords, expected):
    set_tuning_table(HOPPER_TABLE)
    loss = functools.partial(jaxloss.softmax_cross_entropy, **keywords)
    assert has_kernel(jax.value_and_grad(loss), logits, targets) == expected


@requires_one_device
def test_auto_takes_the_kernel_behind_a_dense_layer(set_tuning_table):
    def compute_loss(hidden, kernel, bias, labels):
        return jaxloss.softmax_cross_entropy(hidden @ kernel + bias, labels)

    set_tuning_table(HOPPER_TABLE)
    specs = create_spec(ROW_COUNT, 8), create_spec(8, CLASS_COUNT), create_spec(CLASS_COUNT), LABELS
    assert has_kernel(jax.value_and_grad(compute_loss), *specs)


def test_without_a_table_auto_is_xla(set_tuning_table):
    set_tuning_table([])
    assert not has_kernel(jaxloss.softmax_cross_entropy, LOGITS, LABELS)


@requires_one_device
def test_a_table_entry_gives_a_new_op_the_kernel_within_its_band(set_tuning_table):
    band = {"min_class_count": 512, "max_class_count": 1024, "min_element_count": 0}
    set_tuning_table([HOPPER_TABLE[0]._replace(op="poly1", **band)])
    labels = create_spec(8, dtype="int32")
    selected = [
        has_kernel(extensions.poly1, create_spec(8, width), labels) for width in (511, 512, 1024, 1025)
    ]
    assert selected == [False, True, True, False]
    assert not has_kernel(jaxloss.softmax_cross_entropy, create_spec(8, 512), labels)


@pytest.mark.parametrize(
    ("loss", "shapes", "reason"),
    [
        (jaxloss.softmax_entropy, [(2, 30)], "256 classes or more"),
        (functools.partial(jaxloss.kl_divergence, axis=0), [(300, 300)] * 2, "on the last axis"),
    ],
)
def test_a_backend_says_why_it_cannot_run_a_call(loss, shapes, reason):
    arguments = [np.ones(shape, np.float32) for shape in shapes]
    with pytest.raises(ValueError, match=reason):
        loss(*arguments, implementation="mosaic")
    assert loss(*arguments, implementation="xla") == loss(*arguments)


def compute_policy_loss(hidden, kernel, labels, **keywords):
    return jaxloss.linear_token_loss(
        lambda token: jnp.exp(token.log_prob), hidden, kernel, labels, **keywords
    )


@pytest.mark.parametrize(
    "loss",
    [
        lambda x, y, **keywords: jaxloss.softmax_focal(x, y, **keywords),
        lambda x, y, **keywords: compute_policy_loss(x[:, :3], x[:3], y, **keywords),
        lambda x, y, **keywords: jaxloss.info_nce(x[:, :2], x.T[:, :2], symmetric=False, **keywords),
        lambda x, y, **keywords: jaxloss.softmax_cross_entropy(
            x, np.stack([y, y + 1], 1), label_probabilities=np.tile([0.75, 0.25], (4, 1)), **keywords
        ),
    ],
    ids=["focal", "token_loss", "info_nce", "label_probabilities"],
)
@pytest.mark.extended
def test_every_loss_of_a_label_runs_on_the_kernel(mosaic, loss):
    logits, labels = np.random.default_rng(0).normal(size=(4, 260)).astype(np.float32), np.arange(4) * 80
    actual, expected = (
        jax.value_and_grad(loss)(logits, labels, implementation=name) for name in ("mosaic", "xla")
    )
    jax.tree.map(functools.partial(assert_close, rtol=1e-4, atol=1e-6), actual, expected)


@requires_one_device
@pytest.mark.parametrize(("platform", "expected"), [("cuda", GpuBackend), ("tpu", XlaBackend)])
def test_a_linear_loss_takes_the_statistics_of_its_platform(monkeypatch, platform, expected):
    backend_types, evaluate = set(), XlaBackend.evaluate_softmax
    monkeypatch.setattr(
        XlaBackend, "evaluate_softmax", lambda *args: backend_types.add(type(args[0])) or evaluate(*args)
    )
    arguments = create_spec(9, 4), create_spec(4, 11), create_spec(9, dtype="int32")
    jax.jit(jaxloss.linear_cross_entropy).trace(*arguments).lower(lowering_platforms=(platform,))
    assert backend_types == {expected}


def compute_with_aux(*field_names):
    def compute_loss(*arrays):
        loss, aux = jaxloss.linear_cross_entropy(*arrays, return_aux=True)
        return loss, [getattr(aux, name) for name in field_names]

    return compute_loss


def compute_token_loss(field_name):
    def compute_loss(hidden, kernel, labels):
        return jaxloss.linear_token_loss(
            lambda token, x: x * getattr(token, field_name), hidden, kernel, labels, labels
        ), ()

    return compute_loss


def compute_with_options(**options):
    return lambda *arrays: (jaxloss.linear_cross_entropy(*arrays, **options), ())


@requires_one_device
@pytest.mark.parametrize(
    ("loss", "dtypes", "expected"),
    [
        (compute_with_options(z_loss=0.1, softcap=9.0), ["bfloat16"] * 2, "linear"),
        (compute_with_options(label_smoothing=0.1), ["bfloat16"] * 2, "label"),
        (compute_with_options(), ["bfloat16", "float32"], "label"),
        (compute_with_options(precision="default"), ["float32"] * 2, "linear"),
        (compute_with_options(precision="highest"), ["float32"] * 2, "label"),
        (compute_with_aux("log_prob", "logsumexp"), ["bfloat16"] * 2, "linear"),
        (compute_with_aux("predictions"), ["bfloat16"] * 2, "linear with argmax"),
        (compute_with_aux("entropy"), ["bfloat16"] * 2, "label"),
        (compute_token_loss("log_prob"), ["bfloat16"] * 2, "linear"),
        (compute_token_loss("entropy"), ["bfloat16"] * 2, "xla"),
        (lambda h, w, _: (jaxloss.info_nce(h, w.T), ()), ["bfloat16"] * 2, "linear"),
    ],
)
@pytest.mark.extended
def test_the_next_entry_takes_what_the_linear_kernel_cannot_run(set_tuning_table, loss, dtypes, expected):
    set_tuning_table(create_linear_table() + create_table())
    arguments = (
        create_spec(24, 64, dtype=dtypes[0]),
        create_spec(64, 512, dtype=dtypes[1]),
        create_spec(24, dtype="int32"),
    )
    for function in (loss, jax.value_and_grad(loss, (0, 1), has_aux=True)):
        with jax.default_matmul_precision(None):
            text = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
        launches = re.findall(r"@mosaic_gpu.*-> (.*)", text)
        assert len(launches) == (expected != "xla")
        assert ("tensor<2x256xf32>" in "".join(launches)) == expected.startswith("linear")
        assert ("tensor<2x256xi32>" in "".join(launches)) == expected.endswith("argmax")


@requires_one_device
@pytest.mark.parametrize("implementation", ["xla", "mosaic"])
def test_value_and_grad_traces_one_backend_once(monkeypatch, implementation):
    calls, evaluate_op = [], logits_evaluator.evaluate_op
    monkeypatch.setattr(
        logits_evaluator, "evaluate_op", lambda *args: calls.append(args) or evaluate_op(*args)
    )
    loss = functools.partial(jaxloss.softmax_cross_entropy, implementation=implementation)
    has_kernel(jax.value_and_grad(loss), create_spec(17, 2049), create_spec(17, dtype="int32"))
    assert len(calls) == 1


def compute_linear_loss(logits, labels, **keywords):
    return jaxloss.linear_cross_entropy(logits[:, :16], logits[:16], labels, **keywords)


@pytest.mark.skipif(jax.default_backend() != "cpu" or jax.device_count() > 1, reason="needs one CPU device")
@pytest.mark.parametrize("loss", [jaxloss.softmax_cross_entropy, compute_linear_loss])
@pytest.mark.extended
def test_a_program_traced_beside_a_gpu_still_runs_on_a_cpu(set_tuning_table, loss):
    set_tuning_table(entry._replace(min_class_count=0, min_element_count=0) for entry in HOPPER_TABLE)
    logits, labels = jnp.asarray(np.random.default_rng(0).normal(size=(20, 1100)), "bfloat16"), np.arange(20)
    auto, xla = (functools.partial(loss, implementation=name, where=labels != 3) for name in ("auto", "xla"))
    assert has_kernel(auto, logits, labels)
    actual, expected = (jax.jit(jax.grad(function))(logits, labels) for function in (auto, xla))
    assert_close(actual, expected, rtol=float(jnp.finfo("bfloat16").eps), atol=1e-7)


def apply_strict_promotion(loss):
    def compute_gradient(*arguments):
        with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
            return jax.grad(loss)(*arguments)

    return compute_gradient


def apply_x64(loss):
    def compute_gradient(*arguments):
        with jax.enable_x64(True):
            return jax.grad(loss)(*arguments)

    return compute_gradient


def apply_shard_map(loss):
    mesh = jax.make_mesh((1,), ("rows",), (jax.sharding.AxisType.Auto,))
    mean = lambda *shard: jax.lax.pmean(loss(*shard), "rows")  # noqa: E731
    return jax.jit(jax.grad(jax.shard_map(mean, mesh=mesh, in_specs=jax.P("rows"), out_specs=jax.P())))


def apply_scan(loss):
    def compute_total(logits, labels):
        step = jax.checkpoint(lambda total, scale: (total + loss(logits * scale, labels), None))
        return jax.lax.scan(step, 0.0, jnp.array([1.0, 0.5]))[0]

    return jax.jit(jax.grad(compute_total))


TRANSFORMS = {
    "eager": jax.grad,
    "jit": lambda loss: jax.jit(jax.grad(loss)),
    "scaled": lambda loss: jax.jit(jax.grad(lambda *arguments: loss(*arguments) * 3)),
    "vmap": lambda loss: lambda x, y: jax.vmap(jax.grad(loss), (0, None))(jnp.stack([x, -x]), y),
    "jvp": lambda loss: lambda x, y: jax.jvp(lambda x: loss(x, y), (x,), (x,))[1],
    "second order": lambda loss: jax.jit(lambda x, y: jax.jvp(lambda x: jax.grad(loss)(x, y), (x,), (x,))[1]),
    "strict": apply_strict_promotion,
    "x64": apply_x64,
    "shard_map": apply_shard_map,
    "scan": apply_scan,
}


@pytest.mark.skipif(not get_default_gpu().tuning_table, reason="needs a GPU with a tuning table")
@pytest.mark.parametrize("name", TRANSFORMS)
def test_on_a_gpu_auto_agrees_with_xla(name, set_tuning_table):
    # float32 shows a finer difference.
    set_tuning_table(entry._replace(dtype="float32") for entry in HOPPER_TABLE)
    logits = 3 * jax.random.normal(jax.random.key(0), (ROW_COUNT, CLASS_COUNT))
    labels = jax.random.randint(jax.random.key(1), (ROW_COUNT,), 0, CLASS_COUNT)

    def compute_loss(implementation, logits, labels):
        return jaxloss.softmax_cross_entropy(
            logits, labels, where=labels > 5000, z_loss=1e-4, reduction="sum", implementation=implementation
        )

    auto, xla = (TRANSFORMS[name](functools.partial(compute_loss, option)) for option in ("auto", "xla"))
    assert has_kernel(auto, logits, labels) or jax.device_count() > 1
    assert jnp.allclose(auto(logits, labels), xla(logits, labels), rtol=2e-5, atol=1e-7)


@requires_one_device
def test_one_export_holds_the_backend_of_each_platform(set_tuning_table):
    set_tuning_table(entry._replace(min_class_count=0, min_element_count=0) for entry in HOPPER_TABLE)
    logits, labels = jnp.asarray(np.random.default_rng(0).normal(size=(8, 1024)), "bfloat16"), np.arange(8)
    step = jax.jit(jax.grad(jaxloss.softmax_cross_entropy))
    text = step.trace(logits, labels).lower(lowering_platforms=("cpu", "cuda", "tpu")).as_text()
    assert text.count("custom_call @mosaic_gpu") == 1
    loss = functools.partial(jaxloss.softmax_cross_entropy, implementation="xla")
    exported = jax.export.export(jax.jit(jax.grad(loss)), platforms=("cpu", "cuda", "tpu"))(logits, labels)
    assert_close(exported.call(logits, labels), step(logits, labels), rtol=2**-7)
