"""Decoding from a CUDA graph, with the sampling and the stop check on the device."""
