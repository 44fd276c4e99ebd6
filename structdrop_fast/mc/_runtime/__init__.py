"""One call: its chunks, their CUDA graphs, and when to stop."""
