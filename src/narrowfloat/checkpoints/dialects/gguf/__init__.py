"""GGUF, as llama.cpp reads it.

    <module>.weight        MXFP4 or NVFP4 blocks, with the block scales inside them
    <module>.scale         NVFP4's tensor scale, or one for each expert. It multiplies, and is 1 if it is absent.
    <module>.input_scale   the tensor scale of NVFP4 activations

A Llama has llama.cpp's names, fields and tokenizer. Any other model is stored, and read, under the names that it has.
"""
