"""The Triton kernels that cast, quantize and dequantize."""
