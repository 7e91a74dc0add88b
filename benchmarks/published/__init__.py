"""`python -m benchmarks.published`: time the training steps of five published models, in their authors' code."""
