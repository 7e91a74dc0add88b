"""Dropout that stores no mask, alone or with an activation."""
