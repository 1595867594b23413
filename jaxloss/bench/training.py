"""Time `train` against hand-written optax loops."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

import jaxloss
from jaxloss.bench.timing import Implementation, time_interleaved

type Loop = Callable[[Callable[[], Any]], Any]
"""Takes a parameter factory, whose result it may donate, and returns the final loss."""


@dataclass(frozen=True)
class TrainingTask:
    """Fit y = 2x with SGD. Subclasses replace the model, the data and the optimizer."""

    title: str = "regression"
    example_count: int = 5
    batch_size: int = 5
    step_count: int = 10_000
    learning_rate: float = 0.01

    @property
    def name(self) -> str:
        return f"train {self.title}, {self.step_count} step{'s' * (self.step_count > 1)}"

    def init_params(self) -> Any:
        return jnp.float32(1.5)

    def create_data(self) -> tuple:
        x = np.arange(1, self.example_count + 1, dtype=np.float32)
        return jax.device_put((x, 2 * x))

    def compute_jaxloss_loss(self, params: Any, batch: tuple) -> Array:
        return jaxloss.mse(params * batch[0], batch[1])

    def compute_optax_loss(self, params: Any, batch: tuple) -> Array:
        return optax.squared_error(params * batch[0], batch[1]).mean()

    def split_batches(self, data: tuple) -> list[tuple]:
        starts = range(0, self.example_count, self.batch_size)
        return [tuple(array[start : start + self.batch_size] for array in data) for start in starts]

    def cycle_batches(self, batches: list[tuple]) -> Iterator[tuple]:
        return itertools.islice(itertools.cycle(batches), self.step_count)

    def build_loops(self) -> dict[str, Loop]:
        data = self.create_data()
        train_loop = self.build_train_loop(
            lambda: data, batch_size=self.batch_size, learning_rate=self.learning_rate
        )
        optimizer = optax.sgd(self.learning_rate)
        return {"jaxloss": train_loop} | self.build_manual_loops(self.split_batches(data), optimizer)

    def build_train_loop(self, get_data: Callable[[], Any], **keywords: Any) -> Loop:
        train = partial(jaxloss.train, self.compute_jaxloss_loss, steps=self.step_count, progress=False)
        return lambda init_params: train(init_params(), get_data(), **keywords).losses[-1]

    def build_manual_loops(
        self, batches: list[tuple], optimizer: Any, with_scan: bool = True
    ) -> dict[str, Loop]:
        def run_step(loss_fn: Callable, carry: tuple, batch: tuple) -> tuple[tuple, Array]:
            params, state = carry
            loss, gradient = jax.value_and_grad(loss_fn)(params, batch)
            updates, state = optimizer.update(gradient, state, params)
            return (optax.apply_updates(params, updates), state), loss

        def run_python_loop(jitted_step: Callable, init_params: Callable[[], Any]) -> Array:
            carry = (params := init_params()), optimizer.init(params)
            for batch in self.cycle_batches(batches):
                carry, loss = jitted_step(carry, batch)
            return jax.block_until_ready((carry, loss))[1]

        @partial(jax.jit, static_argnums=0, donate_argnums=1)
        def scan_epochs(loss_fn: Callable, params: Any, stacked: tuple) -> tuple[tuple, Array]:
            def run_epoch(carry: tuple, _: None) -> tuple[tuple, Array]:
                return lax.scan(partial(run_step, loss_fn), carry, stacked)

            return lax.scan(
                run_epoch, (params, optimizer.init(params)), length=self.step_count // len(batches)
            )

        def run_scan_loop(loss_fn: Callable, stacked: tuple, init_params: Callable[[], Any]) -> Any:
            return np.asarray(scan_epochs(loss_fn, init_params(), stacked)[1])[-1, -1]

        loops: dict[str, Loop] = {}
        # Timing both losses separates the cost of the loop from the cost of the loss.
        for name, loss_fn in [
            ("optax", self.compute_optax_loss),
            ("optax + jaxloss", self.compute_jaxloss_loss),
        ]:
            loops[name] = partial(run_python_loop, jax.jit(partial(run_step, loss_fn), donate_argnums=0))
            if with_scan:
                stacked = jax.tree.map(lambda *arrays: jnp.stack(arrays), *batches)
                loops[f"{name} in lax.scan"] = partial(run_scan_loop, loss_fn, stacked)
        return loops


def measure_training(task: TrainingTask, seconds: float, **baselines: Implementation) -> dict[str, Any]:
    copy_params = partial(jax.jit(partial(jax.tree.map, jnp.copy)), task.init_params())
    loops = {name: Implementation(partial(loop, copy_params)) for name, loop in task.build_loops().items()}
    loops |= baselines
    final_losses = [float(loop.run()) for loop in loops.values()]
    np.testing.assert_allclose(final_losses, final_losses[0], rtol=1e-2, atol=1e-6)
    timings = time_interleaved(loops, seconds)
    return {"name": task.name, "case": {"loss": "train"}, "bytes": 0, "contestants": timings}
