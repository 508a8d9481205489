"""A mixture of experts: routing, a stable sort, two grouped GEMMs with LoRA, and a weighted sum.

A *pair* is a row and one of the experts that it chose; pair `row * top_k + slot` is its choice number `slot`. The sort
groups the pairs by expert and keeps their order, so within an expert they are still sorted by adapter.

The sorted pairs are then rows to LoRA, as a step's rows are in a dense linear, with a band for 16 ranks of one adapter
on one expert. Only the combinations that occur get a band, so a step reads no other factors.

It is batch-invariant: no GEMM is split along its inputs, and a row's results are added in the order of its choices.
"""
