"""graphc beside PyTorch, JAX and ONNX Runtime. Run it with `python -m benchmarks`."""
