"""The base GEMM, for dense and packed weights, and what ends it."""
