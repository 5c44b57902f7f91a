"""GGUF, as llama.cpp reads it.

    <module>.weight        MXFP4 or NVFP4 blocks, with the block scales inside them; or FP8 elements, or Q8_0 blocks
    <module>.scale         the global scale of NVFP4 or FP8, or one for each expert: a multiplier that defaults to 1
    <module>.input_scale   the global scale of the activations

A model of one of the `families` has llama.cpp's names, fields and tokenizer. Any other model is stored, and read, under
the names that it has.
"""
