"""compressed-tensors, which llm-compressor writes and which transformers and vLLM load.

A weight (out, in) of module `p` is `p.weight` (FP8) or `p.weight_packed` (FP6 and FP4, as bytes), with
`p.weight_scale`. NVFP4 adds `p.weight_global_scale`, which is a divisor, as is `p.input_global_scale`.
"""
