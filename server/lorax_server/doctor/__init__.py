"""Says what is wrong with the GPUs and the host, and what to do about it. Only `timing` and `trial` load torch."""
