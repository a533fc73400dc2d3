"""One module for each library. Its `job(model, **options)` is what the harness runs in a process of its own."""
