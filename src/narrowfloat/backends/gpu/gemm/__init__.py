"""Matrix multiplication. `dispatch` chooses among cuBLAS, the CUDA kernels and the Triton kernel."""
