"""Chains: the work between two convolutions, and the sums and folds of the norms in it."""
