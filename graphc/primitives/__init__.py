"""The primitives. One definition holds a shape rule, a NumPy meaning, a gradient and a batching rule."""
