"""What each kernel means, in plain PyTorch. It serves on a CPU, and the Triton kernels are checked against it."""
