"""Chooses the dropout and the temperature for a trained model, on held-out data."""
