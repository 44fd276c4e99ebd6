"""Attention with our masks."""
