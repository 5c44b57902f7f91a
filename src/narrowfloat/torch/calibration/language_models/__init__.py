"""Calibrates the checkpoint of a causal language model, on text that the model writes itself."""
