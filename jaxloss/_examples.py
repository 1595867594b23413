"""The examples and the two training loops of the Charl manual."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxloss import nn_cross_entropy_loss, nn_mse_loss, train


def print_losses() -> None:
    probabilities = jax.nn.softmax(jnp.array([2, 1, 0.1]))
    examples = {
        "MSE": nn_mse_loss([2.5, 3.8, 5.1, 7.2], [2, 4, 5, 7]),
        "MSE, equal inputs": nn_mse_loss([1, 2, 3], [1, 2, 3]),
        "binary cross-entropy": nn_cross_entropy_loss([0.9, 0.1, 0.8, 0.3, 0.7], [1, 0, 1, 0, 1]),
        "binary cross-entropy, equal inputs": nn_cross_entropy_loss([1, 0, 1], [1, 0, 1]),
        "cross-entropy, one-hot target": nn_cross_entropy_loss(probabilities, [1, 0, 0]),
        "cross-entropy, class index": nn_cross_entropy_loss(probabilities, 0),
    }
    for name, loss in examples.items():
        print(f"{name:36}{loss:.6f}")


def print_regression() -> None:
    def loss_fn(w: Array, batch: tuple[Array, Array]) -> Array:
        return nn_mse_loss(w * batch[0], batch[1])

    x = jnp.arange(1.0, 6.0)
    result = train(loss_fn, 1.5, (x, 2 * x), epochs=100, learning_rate=0.01, progress=False)
    print("\nRegression: y = 2x from w = 1.5")
    for epoch in range(0, 100, 10):
        print(f"epoch {epoch:2}  loss {result.losses[epoch]:.6g}")
    print(f"w = {result.params:.4f}")


def print_classifier() -> None:
    def loss_fn(weights: Array, batch: tuple[Array, Array]) -> Array:
        return nn_cross_entropy_loss(jax.nn.softmax(batch[0] @ weights), batch[1])

    x, weights = jnp.array([[0.5, 1, 0.3, 0.8]]), jax.random.normal(jax.random.key(0), (4, 3))
    result = train(loss_fn, weights, (x, [0]), epochs=50, learning_rate=0.1, progress=False)
    print("\nClassifier: one example of class 0 of 3")
    for epoch, value in enumerate(result.losses):
        print(f"epoch {epoch:2}  loss {value:.4f}", end="\n" if epoch % 5 == 4 else "    ")
    print("probabilities", *(f"{p:.4f}" for p in jax.nn.softmax(x @ result.params)[0]))
