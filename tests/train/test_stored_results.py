"""Results that earlier releases stored still load and resume."""

import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
import pytest
from reference import assert_close
from train.linear_problem import (
    DATA,
    KEY,
    STOCHASTIC_OPTIONS,
    assert_trees_equal,
    compute_loss,
    compute_stochastic_loss,
    get_resume_args,
)

from jaxloss import LoopState, train

pytestmark = pytest.mark.usefixtures("unoptimized")
ADAM, SCHEDULE_FREE = optax.adam(0.1), optax.contrib.schedule_free_adamw(0.1)


def load_results(name):
    """Commit 01f55f2 wrote "first_release", and b77bb59 "second_release".

    Each has a "whole" run of four epochs, and the same one "interrupted" after four steps.
    """
    return pickle.loads((Path(__file__).parent / f"{name}.pickle").read_bytes())


def test_a_result_of_the_first_release():
    stored = load_results("first_release")
    interrupted, uninterrupted = stored["interrupted"], stored["whole"]
    assert (interrupted.state, interrupted.metrics, interrupted.validation, interrupted.best) == (
        None,
        {},
        {},
        None,
    )
    assert interrupted.plot().lines
    resumed = train(
        compute_loss,
        data=DATA,
        epochs=3,
        optimizer=ADAM,
        batch_size=2,
        key=KEY,
        **get_resume_args(interrupted),
    )
    assert_close(resumed.losses, uninterrupted.losses[4:])
    # Equal structures, so that a pytree checkpoint also restores.
    jax.tree.map(assert_close, get_resume_args(resumed), get_resume_args(uninterrupted))


def test_a_result_of_the_second_release():
    stored = load_results("second_release")
    interrupted, uninterrupted = stored["interrupted"], stored["whole"]
    assert list(interrupted.validation["step"]) == [3, 4]
    assert interrupted.best.validation["loss"][-1] == interrupted.validation["loss"].min()
    resumed = train(
        compute_stochastic_loss,
        data=DATA,
        epochs=3,
        batch_size=2,
        validation=DATA,
        **STOCHASTIC_OPTIONS | get_resume_args(interrupted),
    )
    assert_close(resumed.metrics["error"], uninterrupted.metrics["error"][4:])
    assert_close(resumed.validation["loss"], uninterrupted.validation["loss"][1:])
    jax.tree.map(assert_close, get_resume_args(resumed), get_resume_args(uninterrupted))


@pytest.mark.parametrize(
    ("name", "params", "optimizer"),
    [("bfloat16", jnp.bfloat16(0), ADAM), ("schedule_free", jnp.float32(0), SCHEDULE_FREE)],
)
def test_an_opt_state_without_master_params(name, params, optimizer, tmp_path):
    """From a pickle, and through Orbax by the upgrade step in the changelog."""
    interrupted, keywords = load_results("second_release")[name], {"data": DATA, "optimizer": optimizer}
    uninterrupted = train(compute_loss, params, steps=8, **keywords)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "old", get_resume_args(interrupted))
        checkpointer.save(tmp_path / "new", get_resume_args(uninterrupted))
        checkpointer.wait_until_finished()
        template = get_resume_args(train(compute_loss, params, steps=0, **keywords))
        assert_trees_equal(checkpointer.restore(tmp_path / "new", template), get_resume_args(uninterrupted))
        old_template = template | {"opt_state": LoopState(*template["opt_state"][:3])}
        restored = checkpointer.restore(tmp_path / "old", old_template)
    for arguments in (get_resume_args(interrupted), restored):
        resumed = train(compute_loss, steps=4, **arguments, **keywords)
        assert jax.tree.map(jnp.result_type, get_resume_args(resumed)) == jax.tree.map(
            jnp.result_type, get_resume_args(uninterrupted)
        )
        assert_close(resumed.params, uninterrupted.params, rtol=2 * float(jnp.finfo(params.dtype).eps))
