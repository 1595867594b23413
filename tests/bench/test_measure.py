"""Validation and timing of a case. No test depends on a measured duration."""

import jax
import pytest

import jaxloss
from jaxloss.bench import measure, reference
from jaxloss.bench.cases import Case

pytestmark = [pytest.mark.extended, pytest.mark.usefixtures("unoptimized")]


def test_case_lists_the_available_losses():
    with pytest.raises(ValueError, match=r"loss='ctc'; available: softmax_cross_entropy, .*huber"):
        Case("ctc", (2, 10, 5))


def test_case_lists_the_available_call_modes():
    with pytest.raises(ValueError, match=r"\('jit', 'eager'\), got 'vmap'"):
        Case("mse", (4, 4), call="vmap")


def test_out_of_memory_baseline_is_recorded():
    def raise_out_of_memory():
        raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory")

    result = measure.measure(Case("mse", (4, 4)), 0, lambda *_: {"baseline": raise_out_of_memory})
    assert result["contestants"]["baseline"] == {"failure": "out of memory"}


def test_incorrect_loss_is_rejected(monkeypatch):
    monkeypatch.setattr(Case, "build_jaxloss_function", lambda case: lambda primals, *_: primals.sum())
    with pytest.raises(ArithmeticError, match="jaxloss does not match"):
        measure.measure(Case("mse", (4, 4)), 0)


def test_zero_gradient_is_rejected(monkeypatch):
    monkeypatch.setattr(
        Case, "build_jaxloss_function", lambda case: lambda x, y, _: jax.lax.stop_gradient(jaxloss.mse(x, y))
    )
    with pytest.raises(ArithmeticError, match="jaxloss does not match"):
        measure.measure(Case("mse", (4, 4)), 0)


@pytest.mark.parametrize(
    ("case", "corrupt"),
    [
        (Case("softmax_cross_entropy", (9, 4096), "bfloat16"), lambda g: g.at[-1, -64:].set(0)),
        (Case("linear_cross_entropy", (9, 4096), features=3, masked=0.5), lambda g: (g[0], 1.05 * g[1])),
    ],
    ids=["the end of the last row", "the kernel gradient"],
)
def test_partially_incorrect_gradient_is_detected(monkeypatch, case, corrupt):
    monkeypatch.setattr(reference, "_BLOCK_ELEMENT_COUNT", 3 * 4096)
    monkeypatch.setattr(reference, "_CHECKED_ELEMENT_COUNT", 2 * 4096)
    inputs = case.create_inputs()
    expected = reference.compute_reference(case, inputs)
    loss, gradient = jax.jit(case.build_program(case.build_jaxloss_function()))(*inputs)
    assert reference.compare_output(case, (loss, gradient), expected, strict=True)[0]
    assert not reference.compare_output(case, (loss, corrupt(gradient)), expected, strict=True)[0]


@pytest.mark.parametrize("faster", ["integer labels", "one_hot"])
def test_optax_result_is_its_fastest_formulation(monkeypatch, faster):
    def fake_timing(implementations, *_):
        return {name: {"seconds": 1 if name.endswith(faster) else 2} for name in implementations}

    monkeypatch.setattr(measure, "time_interleaved", fake_timing)
    optax = measure.measure(Case("softmax_cross_entropy", (8, 5), gradient=False), 0)["contestants"]["optax"]
    assert (optax["formulation"], optax["seconds"]) == (faster, 1)
    assert sorted(metrics["seconds"] for metrics in optax["formulations"].values()) == [1, 2]
