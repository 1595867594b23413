"""Memory traffic in the optimized GPU HLO of the losses. Requires the CUDA plugin, but no GPU."""

import math
import re
from functools import partial

import jax
import jax.numpy as jnp
import pytest

import jaxloss

pytest.importorskip("jax_plugins.xla_cuda13")
from benchmarks.hlo import (
    FUSED_LINEAR_LOSSES,
    OTHER_SHAPE_CASES,
    PASS_BUDGETS,
    analyze_case,
    analyze_fused_linear_loss,
    analyze_hlo,
    analyze_linear_cross_entropy,
    build_masked_z_loss,
)

pytestmark = pytest.mark.extended
ROW_COUNT = 8192


def get_argument_specs(class_count, dtype="bfloat16", row_count=ROW_COUNT):
    return ((row_count, class_count), dtype), ((row_count,), "int32")


ROW_LOSS_PATTERN = "^softmax|^cross_entropy|divergence|multiclass|cosine|triplet"
TARGETS = [("H100", 50257), ("H100", 131072), ("A100", 32000), ("L4", 50257), ("T4", 50257)]


@pytest.mark.parametrize(
    ("name", "gpu", "class_count"),
    [
        (name, *target)
        for name in PASS_BUDGETS
        # An elementwise loss is one fusion on every GPU and at every class count.
        for target in (TARGETS if re.search(ROW_LOSS_PATTERN, name) else TARGETS[:1])
    ],
)
def test_loss_is_within_its_pass_budget(name, gpu, class_count):
    budget = PASS_BUDGETS[name]
    case = budget.create_case(class_count, ROW_COUNT)

    def compute_with_options(primals, constants, _):
        mask = jax.lax.optimization_barrier(jnp.ones((ROW_COUNT, 1)[: len(case.loss_shape)], bool))
        options = case.spec.options | ({"temperature": 0.7} if re.search("^softmax|divergence", name) else {})
        return case.build_jaxloss_function(weights=1.0 + mask, **options)(primals, constants, mask)

    functions = [compute_with_options, *[case.build_jaxloss_function()] * ((gpu, class_count) == TARGETS[0])]
    for function in functions:
        result = analyze_case(gpu, case, function)
        assert 1 <= result.passes <= budget.max_passes
        assert result.temporary_bytes < 0.05 * 2 * ROW_COUNT * class_count


# A scatter needs its array in float32, and the hinge gradient must match the maximum bit for bit.
MATERIALIZES_CAST = "softmax_cross_entropy, top-k", "cross_entropy", "multiclass_hinge"


@pytest.mark.parametrize("name", [name for name in PASS_BUDGETS if name not in MATERIALIZES_CAST])
def test_float32_cast_is_not_materialized(name):
    case = PASS_BUDGETS[name].create_case(50257, ROW_COUNT)

    def upcast_array(array):
        return array.astype(jnp.float32) if array.dtype == jnp.bfloat16 else array

    result = analyze_case(
        "H100", case, lambda *arrays: case.build_jaxloss_function()(*jax.tree.map(upcast_array, arrays))
    )
    assert result.passes <= PASS_BUDGETS[name].max_passes
    assert result.temporary_bytes < 0.05 * 2 * ROW_COUNT * 50257


@pytest.mark.parametrize(
    "prepare",
    [lambda x, y: (x[:, :-1], y[:, 1:]), lambda x, y: (x, jax.nn.one_hot(y, x.shape[-1]))],
    ids=["shifted", "one_hot"],
)
def test_slice_or_one_hot_is_not_materialized(prepare):
    step = jax.value_and_grad(lambda *data: jaxloss.softmax_cross_entropy(*prepare(*data)))
    result = analyze_hlo("H100", step, ((8, 1024, 50257), "bfloat16"), ((8, 1024), "int32"))
    assert result.passes <= 3
    assert result.temporary_bytes < 0.05 * 2 * ROW_COUNT * 50257


@pytest.mark.parametrize("loss", [jaxloss.kl_divergence, jaxloss.js_divergence])
def test_divergence_gradients_materialize_no_intermediates(loss):
    logits = get_argument_specs(50257)[0]
    result = analyze_hlo("H100", jax.value_and_grad(loss, (0, 1)), logits, logits)
    assert result.passes <= 10
    assert result.temporary_bytes < 0.05 * 2 * ROW_COUNT * 50257


@pytest.mark.parametrize(
    ("loss", "targets", "passes"),
    [
        (jaxloss.softmax_cross_entropy, ["labels"], 3),
        (partial(jaxloss.softmax_cross_entropy, label_smoothing=0.1, softcap=30.0), ["labels"], 4),
        (partial(jaxloss.softmax_cross_entropy, softcap=30.0), ["soft"], 6),
        (jaxloss.softmax_entropy, [], 5),
        (jaxloss.kl_divergence, ["soft"], 7),
    ],
    ids=["labels", "smoothing", "soft", "entropy", "kl"],
)
def test_channels_first_layout_materializes_no_intermediates(loss, targets, passes):
    argument_specs = {"soft": ((16, 150, 256, 256), "bfloat16"), "labels": ((16, 256, 256), "int32")}
    result = analyze_hlo(
        "H100", jax.value_and_grad(partial(loss, axis=1)), *map(argument_specs.get, ["soft", *targets])
    )
    assert result.passes <= passes
    assert result.temporary_bytes < 0.2 * 2 * math.prod(argument_specs["soft"][0])  # a few values per pixel


# JAX 0.11 splits the softmax before dice in two, and then optax's best formulation takes 13.5 passes.
MAX_PASSES = 10 if jax.__version_info__ >= (0, 12) else 12, 8, math.inf


@pytest.mark.parametrize(
    ("case", "passes", "gib"), [*zip(OTHER_SHAPE_CASES, MAX_PASSES, (0.4, 1.5, 2), strict=True)], ids=str
)
def test_losses_of_other_shapes(case, passes, gib):
    result = analyze_case("H100", case, case.build_jaxloss_function())
    assert result.passes <= passes
    assert result.temporary_bytes <= gib * 2**30


@pytest.mark.parametrize("class_count", [32000, 50257, 131072, 262144])
@pytest.mark.parametrize(("implementation", "gradient_passes"), [("xla", 3), ("mosaic", 2)])
def test_passes_and_temporaries(implementation, gradient_passes, class_count):
    loss = build_masked_z_loss(implementation)
    for function, passes in [(loss, 1), (jax.value_and_grad(loss), gradient_passes)]:
        result = analyze_hlo("H100", function, *get_argument_specs(class_count))
        assert result.passes == passes
        assert (
            result.temporary_bytes
            < (0.01 if implementation == "mosaic" else 0.05) * 2 * ROW_COUNT * class_count
        )


@pytest.mark.parametrize(
    "scale_loss",
    [lambda loss, _: loss / 4, lambda loss, labels: loss * labels[0]],
    ids=["constant", "traced"],
)
def test_a_scaled_mosaic_loss_takes_three_passes(scale_loss):
    step = jax.value_and_grad(
        lambda logits, labels: scale_loss(build_masked_z_loss("mosaic")(logits, labels), labels)
    )
    result = analyze_hlo("H100", step, *get_argument_specs(50257))
    assert result.passes == 3
    assert result.temporary_bytes < 2**22


def test_per_row_cotangents_take_three_passes():
    def compute_loss(logits, labels):
        losses = jaxloss.softmax_cross_entropy(logits, labels, reduction="none", implementation="mosaic")
        return (losses**2).sum()

    result = analyze_hlo("H100", jax.value_and_grad(compute_loss), *get_argument_specs(50257))
    assert result.passes == 3
    assert result.temporary_bytes < 2**22


@pytest.mark.parametrize(
    ("tied", "implementation", "gib"), [(False, "auto", 4), (True, "auto", 4), (False, "mosaic", 3)]
)
def test_temporaries_of_a_large_masked_linear_cross_entropy(tied, implementation, gib):
    assert analyze_linear_cross_entropy(tied, implementation).temporary_bytes <= gib * 2**30


@pytest.mark.parametrize("name", FUSED_LINEAR_LOSSES)
def test_large_post_training_loss_fits_in_6_gib(name):
    assert analyze_fused_linear_loss(name).temporary_bytes <= 6 * 2**30


@pytest.mark.parametrize("loss", [jaxloss.kl_divergence, jaxloss.js_divergence])
def test_the_mean_of_a_divergence_reads_each_input_twice(loss):
    logits = get_argument_specs(50257)[0]
    assert analyze_hlo("H100", loss, logits, logits).passes == 4
