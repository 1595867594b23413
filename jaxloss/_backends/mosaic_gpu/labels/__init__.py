"""The label kernel: a softmax op with labels, in one pass for the sums and one for the gradient."""
