"""Launchers for the CUDA kernels. All memory comes from torch, and nothing waits for the device."""
