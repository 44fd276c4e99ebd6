"""Training a network, its checkpoint, and what it predicts."""
