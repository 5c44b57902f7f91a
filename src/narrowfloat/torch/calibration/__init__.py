"""Calibration: fits quantized weights to what a model computes on sample inputs."""
