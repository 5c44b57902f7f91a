"""`Array` and `Quantized`, and their exchange with other frameworks."""
