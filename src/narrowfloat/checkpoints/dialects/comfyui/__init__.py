"""ComfyUI: one file without a config, in which each quantized layer is marked with its format.

Its NVFP4 uses ModelOpt's tensor names, but another byte layout.
"""
