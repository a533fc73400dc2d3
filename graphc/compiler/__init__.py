"""Passes from a declared graph to an optimised, differentiated one. `pipeline` lists them."""
