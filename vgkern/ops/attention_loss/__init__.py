"""The attention losses of PRVG, from weights or from logits."""
