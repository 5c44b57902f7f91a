"""ComfyUI: one file without a config, in which each quantized layer is marked with its format.

Its NVFP4 has ModelOpt's names over different bytes.
"""
