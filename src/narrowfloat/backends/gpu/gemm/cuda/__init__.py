"""The CUDA GEMMs, which multiply 16-bit activations by an MXFP4, NVFP4 or FP8 weight on NVIDIA GPUs."""
