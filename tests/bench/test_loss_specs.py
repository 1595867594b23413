"""The benchmark specs of the losses."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxloss
from benchmarks.cases import ExtendedCase
from benchmarks.losses.registry import LOSS_SPECS
from benchmarks.losses.spec import ExtendedLossSpec
from jaxloss.bench import measure, reference
from jaxloss.bench.inputs import sample_linear_operands, sample_reals

pytestmark = [pytest.mark.extended, pytest.mark.usefixtures("unoptimized")]


@pytest.mark.parametrize("name", LOSS_SPECS)
def test_every_formulation_matches_jaxloss(name):
    spec = LOSS_SPECS[name]
    shape = (2, 10, 5) if name.startswith(("ctc", "dice")) else (8, 5)
    case = ExtendedCase(name, shape, options=bool(spec.options), features=3 * spec.is_fused_linear)
    functions = [case.build_jaxloss_function(), *case.build_optax_functions().values()]
    actual, *baselines = jax.jit(lambda *fields: [function(*fields) for function in functions])(
        *case.create_inputs()
    )
    np.testing.assert_allclose(jnp.stack(baselines), actual, rtol=1e-5)


THREE_ARRAYS = ExtendedLossSpec(
    lambda x, y, z: jaxloss.mse(x + y, z),
    lambda rng, config: (sample_reals(rng, config), sample_reals(rng, config)),
    sample_reals,
    {"default": lambda x, y, z: (x + y - z) ** 2},
    torch_loss=None,
)
TWO_LINEAR_LAYERS = ExtendedLossSpec(
    lambda x, w, y, v: 5 * jaxloss.mse(x @ w, y @ v),
    sample_linear_operands,
    sample_linear_operands,
    {"default": lambda x, y: ((x - y) ** 2).sum(-1)},
    torch_loss=None,
    has_class_axis=True,
)


@pytest.mark.parametrize(
    ("spec", "feature_count", "expected_bytes"), [(THREE_ARRAYS, 0, 5 * 160), (TWO_LINEAR_LAYERS, 3, 0)]
)
def test_new_loss_needs_only_a_spec(monkeypatch, spec, feature_count, expected_bytes):
    monkeypatch.setitem(LOSS_SPECS, "new", spec)
    monkeypatch.setattr(reference, "_BLOCK_ELEMENT_COUNT", 20)
    result = measure.measure(ExtendedCase("new", (8, 5), features=feature_count), 0)
    assert result["bytes"] == expected_bytes
    assert result["contestants"]["jaxloss"]["gradient_error"] < 1e-5
    assert "seconds" in result["contestants"]["floor"]
