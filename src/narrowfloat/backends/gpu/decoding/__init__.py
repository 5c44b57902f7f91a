"""The CUDA kernels of a fused decoding step, for one token at a time."""
