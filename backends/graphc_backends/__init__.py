"""Executors: they run a compiled step, and own its memory and threads."""
