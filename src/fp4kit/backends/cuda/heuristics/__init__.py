"""The choice of a kernel and its config: pure functions of shapes and device facts, tested without a GPU."""
