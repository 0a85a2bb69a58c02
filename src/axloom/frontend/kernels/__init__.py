"""Loop kernels: tensors that a user defines by index expressions."""
