"""Dropout, a residual sum and LayerNorm in one pass."""
