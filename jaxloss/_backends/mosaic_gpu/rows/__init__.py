"""The row kernel: any softmax op, on a row that is held in shared memory."""
