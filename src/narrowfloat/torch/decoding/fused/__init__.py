"""Fused decoding steps for Llama-like models: what such a model is made of, and its step on each kind of device."""
