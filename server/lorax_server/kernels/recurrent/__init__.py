"""The gated delta rule, over recurrent state in the pool. `DeltaHeads` has the maths.

The two forms round differently, so a row always takes its own, also when it is computed again:

- `scan.py`: prompt rows take the chunked scan, in tiles of SCAN_ROWS that start at absolute positions. The state passes
  from tile to tile in float32, in registers or through the pool, so where a chunk ends changes no bit.
- `step.py`: generated rows take the recurrence, one at a time.
"""
