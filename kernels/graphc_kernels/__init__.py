"""Code generators: from the kernels of a Program to native code."""
