"""The Triton kernels. Importing one imports Triton, so only compiler.py does that, and only when it must.

Every GEMM computes out[M, N] = x[M, K] w[N, K]^T, where x is the activations and w the weights. A program
computes one BLOCK_M x BLOCK_N tile of `out`, and a "step" of its main loop takes BLOCK_K columns. An FP4
operand consists of "codes" (E2M1, two in a byte), one scale byte for each "block" of 16 or 32 columns, and
optionally a float32 "global scale" for each row. A gated GEMM has two projections, gate and up, which its
epilogue combines. Only input_gradient_gemm.py, for the backward pass, sums over N instead.

The GEMMs are in the files named *_gemm.py, and they are built from these parts:

    operands.py      addresses of tensors, in every layout
    scheduler.py     which tile a program takes; groups.py adds to that for grouped GEMMs
    loads.py         the loads of one step
    decode.py        FP4 to floats; encode.py does the reverse
    block_scaled.py  the MMA of FP4 tensor cores; signs.py repairs what it gets wrong
    epilogue.py      accumulators to outputs, and split-K
"""
