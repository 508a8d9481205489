"""Triton kernels, each beside its reference in PyTorch. Nothing here knows about models."""
