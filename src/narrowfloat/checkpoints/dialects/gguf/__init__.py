"""GGUF, as llama.cpp reads it.

    <module>.weight        MXFP4 or NVFP4 blocks, with the block scales inside them
    <module>.scale         NVFP4's global scale, or one for each expert: a multiplier that defaults to 1
    <module>.input_scale   the global scale of NVFP4 activations

A Llama has llama.cpp's names, fields and tokenizer. Any other model is stored, and read, under the names that it has.
"""
