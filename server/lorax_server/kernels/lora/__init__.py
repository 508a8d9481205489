"""The two GEMMs of LoRA, shrink and expand, for any mix of adapters and ranks."""
