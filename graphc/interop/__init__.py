"""Taking models in from other libraries, and out to them."""
