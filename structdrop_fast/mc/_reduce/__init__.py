"""From the samples of each output to its `Prediction`."""
