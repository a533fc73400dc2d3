"""Compiled functions: what `compile` checks and collects, and what happens at each call."""
