"""Runs the model once, and writes down all that it does."""
