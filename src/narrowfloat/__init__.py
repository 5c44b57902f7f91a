"""FP8, FP6 and FP4 tensors on the hardware you have."""
