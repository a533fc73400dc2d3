"""The public tensor ops: they check and convert their arguments, then compose primitives."""
