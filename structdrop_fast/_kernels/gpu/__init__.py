"""The two GPU backends. They share a target, whose convolutions and norms are in Triton for both."""
