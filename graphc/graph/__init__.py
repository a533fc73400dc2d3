"""The graph: tensors, their sizes and types, and ways to walk them."""
