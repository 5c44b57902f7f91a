"""Quantizing with calibration. What runs the model is in `narrowfloat.torch.calibration`."""
