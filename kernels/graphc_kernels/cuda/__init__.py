"""CUDA C for the kernels and loops of a Program."""
