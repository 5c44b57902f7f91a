"""NVIDIA ModelOpt's export for TensorRT-LLM, vLLM and SGLang.

A weight (out, in) of module `p` is `p.weight` and `p.weight_scale`. NVFP4 adds `p.weight_scale_2`, a global multiplier.
The stacked experts of gpt-oss and Llama 4 are `p`, `p_weight_scale` and so on, with the last two axes of their *bytes*
transposed: a byte of FP4 still holds two neighbours along `in`.
"""
