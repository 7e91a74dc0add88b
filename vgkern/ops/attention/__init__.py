"""Fused masked attention, co-attention and proposal attention, which share their kernels."""
