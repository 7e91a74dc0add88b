"""Attention in Triton. Importing anything here imports Triton."""
