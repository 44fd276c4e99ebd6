"""Convolutions: `masked` ones apply a prologue as they load and have gradients, and `plain` ones have none."""
