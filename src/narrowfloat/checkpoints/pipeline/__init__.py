"""Quantizes, converts and compares whole checkpoints."""
