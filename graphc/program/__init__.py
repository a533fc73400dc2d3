"""The Program: backend-neutral kernels over buffers, and how a graph becomes one."""
