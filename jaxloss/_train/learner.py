"""The computation of one training step and of one validation step."""

import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.extend.core import Jaxpr

from jaxloss._numerics.dtypes import get_compute_dtype, is_float
from jaxloss._train import master_params, optimizers, schedule_free
from jaxloss._train.gradient_flow import find_differentiable_outputs
from jaxloss._train.models import ModelAdapter, Weights
from jaxloss._train.objective import LOSS, LossOutput, Objective
from jaxloss._train.steps import Leaves, Records, StepOutput
from jaxloss._train.tracing import Traced, compute_cache_key, get_or_create, stage_function, trace_function
from jaxloss._train.validation import VALUE_PREFIX, WEIGHT_PREFIX
from jaxloss._train.weighting import evaluate_with_weights


class Carry(NamedTuple):
    """Everything that a step updates. Compiled code receives only its leaves, whatever their containers."""

    weights: Weights
    state: Any
    copies: master_params.Copies
    opt_state: Any

    @property
    def fast_params(self) -> Any:
        return optimizers.get_fast_params(self.weights.trained)

    @property
    def trained_leaf_count(self) -> int:
        """The trained parameters are the first leaves of the carry."""
        return len(jax.tree.leaves(self.weights.trained))

    def compute_eval_weights(self) -> Weights:
        if not schedule_free.is_used(self.opt_state):
            return self.weights
        master = master_params.merge_copies(self.weights.trained, self.copies)
        eval_params = schedule_free.compute_eval_params(master, self.opt_state)
        return self.weights._replace(trained=master_params.cast_like(eval_params, self.weights.trained))


@dataclass(eq=False)
class Learner:
    objective: Objective
    adapter: ModelAdapter
    optimizer: optax.GradientTransformation
    carry_structure: Any
    _update_key: Hashable | None = None

    def unflatten_carry(self, leaves: Leaves) -> Carry:
        return jax.tree.unflatten(self.carry_structure, leaves)

    def trace_training(
        self, learning_rate: float | None, leaves: Leaves, batch: Any, key: Array | None
    ) -> Traced:
        """The loss and the update determine a step, so the gradient is traced only if one of them is new."""

        def run_forward(leaves: Leaves, batch: Any, key: Array | None) -> StepOutput:
            carry = self.unflatten_carry(leaves)
            _, (output, weights) = self.compute_loss(carry.fast_params, carry, batch, key)
            return jax.tree.leaves((weights, output.state)), _build_record(output)

        def trace_step() -> Traced:
            return trace_function(self._run_training_step, learning_rate, leaves, batch, key)

        carry, staged = self.unflatten_carry(leaves), stage_function(run_forward, leaves, batch, key)
        _warn_if_no_gradient(*staged, carry.trained_leaf_count)
        self._update_key = self._update_key or self._compute_update_key(learning_rate, carry)
        derivative_order = optimizers.get_derivative_order(self.optimizer, carry.opt_state)
        cache_keys = self._update_key, compute_cache_key(*staged, derivative_order)
        return get_or_create(cache_keys, trace_step) if all(cache_keys) else trace_step()

    def _compute_update_key(self, learning_rate: float | None, carry: Carry) -> Hashable | None:
        def update_leaves(learning_rate: Array | None, leaves: Leaves, loss: Array, gradient: Any) -> Leaves:
            carry = self.unflatten_carry(leaves)
            return jax.tree.leaves(
                self.update_carry(learning_rate, carry, loss, gradient, _compute_dummy_loss)
            )

        if fingerprint := optimizers.compute_fingerprint(self.optimizer):
            # An optimizer can distinguish parameters by their paths in the pytree.
            paths = tuple(path for path, _ in jax.tree.leaves_with_path(carry.weights.trained))
            return fingerprint, learning_rate is None, paths
        args = learning_rate, jax.tree.leaves(carry), np.float32(0), carry.fast_params
        return compute_cache_key(*stage_function(update_leaves, *args))

    def trace_validation(self, leaves: Leaves, _: Leaves, batch: Any, key: Array | None) -> Traced:
        def run_validation_step(leaves: Leaves, batch: Any, key: Array | None) -> StepOutput:
            carry = self.unflatten_carry(leaves)

            def evaluate_batch() -> tuple[Records, Records]:
                weights = carry.compute_eval_weights()
                weights = weights._replace(trained=optimizers.get_slow_params(weights.trained))
                model = self.adapter.build_model(weights, training=False)
                output = self.objective(model, batch, key, carry.state, training=False)
                return _build_record(output), output.explicit_weights

            (values, explicit_weights), (inferred_weights, _) = evaluate_with_weights(evaluate_batch)
            records = {VALUE_PREFIX: values, WEIGHT_PREFIX: inferred_weights | explicit_weights}
            return [], {prefix + name: records[prefix][name] for prefix in records for name in values}

        return trace_function(run_validation_step, leaves, batch, key)

    def compute_loss(
        self, params: Any, carry: Carry, batch: Any, key: Array | None
    ) -> tuple[Array, tuple[LossOutput, Weights]]:
        weights = carry.weights._replace(trained=params)
        model = self.adapter.build_model(weights)
        output = self.objective(model, batch, key, carry.state, training=True)
        return output.loss, (output, self.adapter.extract_weights(model, weights))

    def update_carry(
        self, learning_rate: Any, carry: Carry, loss: Array, gradient: Any, value_fn: Callable[[Any], Array]
    ) -> Carry:
        params = carry.weights.trained
        master = master_params.merge_copies(params, carry.copies)
        master, opt_state = optimizers.apply_optimizer(
            self.optimizer,
            learning_rate,
            master,
            carry.opt_state,
            loss,
            master_params.cast_like(gradient, optimizers.get_fast_params(master)),
            lambda trial_params: value_fn(master_params.cast_like(trial_params, carry.fast_params)),
        )
        weights = carry.weights._replace(trained=master_params.cast_like(master, params))
        return Carry(weights, carry.state, master_params.extract_copies(master, params), opt_state)

    def _run_training_step(
        self, learning_rate: Array | None, leaves: Leaves, batch: Any, key: Array | None
    ) -> StepOutput:
        carry = self.unflatten_carry(leaves)
        params = carry.fast_params
        gradient, (output, new_weights) = jax.grad(self.compute_loss, has_aux=True)(params, carry, batch, key)
        # An optimizer that skips a non-finite batch cannot exclude it from a running mean in the state.
        untrained, state = jax.tree.map(
            lambda new, old: jnp.where(jnp.isfinite(output.loss), new, old) if is_float(old) else new,
            (new_weights.untrained, output.state),
            (carry.weights.untrained, carry.state),
        )
        trained = new_weights.trained if params is carry.weights.trained else carry.weights.trained
        new_carry = self.update_carry(
            learning_rate,
            carry._replace(weights=Weights(trained, untrained), state=state),
            output.loss,
            optimizers.conjugate_leaves(gradient),
            lambda trial_params: self.compute_loss(trial_params, carry, batch, key)[0],
        )
        return jax.tree.leaves(new_carry), _build_record(output)


def _warn_if_no_gradient(jaxpr: Jaxpr, output_shapes: Any, parameter_count: int) -> None:
    is_parameter = [index < parameter_count for index in range(len(jaxpr.invars))]
    flags = find_differentiable_outputs(jaxpr, is_parameter)
    if not jax.tree.unflatten(jax.tree.structure(output_shapes), flags)[1][LOSS]:
        warnings.warn(
            "The loss has no gradient for params, so training cannot lower it. Check that loss_fn uses "
            "its first argument and not a global. For zero_one, argmax or a comparison, train on "
            "softmax_cross_entropy or hinge, and return the error rate as a metric.",
            RuntimeWarning,
            skip_file_prefixes=(str(Path(__file__).parent),),
        )


@jax.jit
def _compute_dummy_loss(params: Any) -> Array:
    return jnp.asarray(sum(abs(leaf).sum(dtype=float) for leaf in jax.tree.leaves(params)))


def _build_record(output: LossOutput) -> Records:
    values = {LOSS: output.loss, **output.metrics}
    return {name: x.astype(get_compute_dtype(x)) if is_float(x) else x for name, x in values.items()}
