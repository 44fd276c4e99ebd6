"""`MonteCarlo.tiled`: a large input cut into windows, whose statistics are blended into maps."""
