"""The linear kernel: a matmul for Hopper whose epilogue takes the exponentials of the logits."""
