"""Vector code for CPUs, as LLVM IR."""
