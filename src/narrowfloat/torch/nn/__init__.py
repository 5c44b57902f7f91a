"""Modules that hold packed weights, or that train in FP8 or FP4."""
