"""Benchmarks: `make bench` on the CPU, and `make gpu-bench`."""
