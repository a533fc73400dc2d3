"""Data-parallel training: its speed beside one process and PyTorch's, and what each mode does to the loss."""
