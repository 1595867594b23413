"""The training tasks of the published benchmarks."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import jaxloss
from jaxloss.bench.training import Loop, TrainingTask


@dataclass(frozen=True)
class MlpTask(TrainingTask):
    """Train an MLP classifier on random data."""

    widths: tuple[int, ...] = (64, 96, 10)
    """The sizes of the input and of each layer."""
    use_adam: bool = False
    is_streaming: bool = False
    """Whether the batches come from an iterator over host arrays."""

    def init_params(self) -> Any:
        rng = np.random.default_rng(0)
        return [
            (jnp.array(rng.standard_normal((m, n), np.float32) / np.float32(m**0.5)), jnp.zeros(n))
            for m, n in itertools.pairwise(self.widths)
        ]

    def create_data(self) -> tuple:
        rng = np.random.default_rng(1)
        examples = rng.standard_normal((self.example_count, self.widths[0]), np.float32)
        data = examples, rng.integers(0, self.widths[-1], self.example_count, np.int32)
        return data if self.is_streaming else jax.device_put(data)

    def compute_logits(self, params: Any, activations: Any, relu: Callable = jax.nn.relu) -> Any:
        for kernel, bias in params[:-1]:
            activations = relu(activations @ kernel + bias)
        return activations @ params[-1][0] + params[-1][1]

    def compute_jaxloss_loss(self, params: Any, batch: tuple) -> Array:
        return jaxloss.softmax_cross_entropy(self.compute_logits(params, batch[0]), batch[1])

    def compute_optax_loss(self, params: Any, batch: tuple) -> Array:
        logits = self.compute_logits(params, batch[0])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()

    def build_loops(self) -> dict[str, Loop]:
        data = self.create_data()
        batches = self.split_batches(data)
        optimizer = (optax.adam if self.use_adam else optax.sgd)(self.learning_rate)
        keywords = {"optimizer": optimizer} if self.use_adam else {"learning_rate": self.learning_rate}
        if self.is_streaming:
            train_loop = self.build_train_loop(partial(self.cycle_batches, batches), **keywords)
        else:
            train_loop = self.build_train_loop(lambda: data, batch_size=self.batch_size, **keywords)
        with_scan = not self.is_streaming and self.step_count % len(batches) == 0 and not is_large(self)
        loops = self.build_manual_loops(batches, optimizer, with_scan)
        return {"jaxloss": train_loop} | ({"optax": loops["optax"]} if is_large(self) else loops)


def is_large(task: TrainingTask) -> bool:
    """Whether the model has over 10 million parameters, so that the cost of the loss is negligible."""
    return isinstance(task, MlpTask) and sum(m * n for m, n in itertools.pairwise(task.widths)) > 10**7


TRAINING_TASKS = [
    TrainingTask(),
    MlpTask("MLP", 3200, 64, 5000, 0.01),
    MlpTask("MLP with Adam", 3200, 64, 5000, 1e-4, use_adam=True),
    MlpTask("MLP on a stream", 3200, 64, 5000, 0.01, is_streaming=True),
    MlpTask("MLP with Adam on a stream", 3200, 64, 5000, 1e-4, use_adam=True, is_streaming=True),
    # The partial last batch is a second shape to trace.
    MlpTask("MLP with Adam, called again", 3210, 64, 1, 1e-4, use_adam=True),
    MlpTask(
        "50 million parameters with Adam", 1024, 64, 64, 1e-5, (2048, 4096, 4096, 4096, 2048), use_adam=True
    ),
]
