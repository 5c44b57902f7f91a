"""The jobs over whole checkpoints: quantize, convert and compare."""
