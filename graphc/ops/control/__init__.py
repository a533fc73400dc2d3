"""Loops and gradients, as users declare them."""
