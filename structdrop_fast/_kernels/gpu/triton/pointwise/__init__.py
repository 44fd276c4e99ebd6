"""Ops without a core, the epilogues of convolutions, and the sums and folds of their norms."""
