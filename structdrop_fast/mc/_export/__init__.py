"""`MonteCarlo.export`: one pass is captured with symbolic shapes, and traced again with all the samples at once."""
