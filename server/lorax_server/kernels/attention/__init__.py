"""Causal attention over paged KV, with RoPE, and optionally a sliding window, a soft cap, sinks and an output gate.

Prompt tokens and generated tokens take different kernels, and each always takes its own:

- `prefill.py`: a prompt row walks its context in tiles at absolute positions. A tile that it may not see changes
  nothing, so its bits do not depend on where its chunk began. `prefill_hopper.py` does the same, faster, on Hopper.
- `decode.py`: a generated row's context is split by its own length (split-KV), and a reduction joins the splits.

Loads are masked, since the unwritten end of a block may hold NaN, and so may the freed pages behind a window.
"""
