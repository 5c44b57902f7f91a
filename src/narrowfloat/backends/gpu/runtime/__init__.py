"""Compiles and launches kernels, and describes memory to them."""
