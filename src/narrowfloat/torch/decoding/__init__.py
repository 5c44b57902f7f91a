"""Generates text with language models, and compares their predictions."""
