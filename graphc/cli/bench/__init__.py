"""Timing engines side by side: the harness, and the `graphc bench` command on top of it."""
