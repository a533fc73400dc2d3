"""`gx.fit`: a training loop for data that fits in memory."""
