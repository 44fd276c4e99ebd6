"""A whole data set: its batches, the ranks that share them, and where results are kept."""
