"""Minimum-cost one-to-one matching of queries and targets."""
