"""AMD Quark's own export, with `real_quantized` weights.

A weight (out, in) of module `p` is `p.weight` and `p.weight_scale`; NVFP4 adds `p.weight_scale_2`, a global multiplier.
The KV cache scales are the output scales of `k_proj` and `v_proj`. Each of gpt-oss's experts is a module.
"""
