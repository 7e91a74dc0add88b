"""Training, evaluation and prediction with the reference models."""
