"""Formats that the loader, the host and the kernels agree on. Nothing here imports Triton."""
