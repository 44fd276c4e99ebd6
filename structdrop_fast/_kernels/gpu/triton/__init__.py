"""The kernels in Triton. This module imports without Triton; the launchers need it.

In each folder *plan chooses tiles, *_kernels and what they import are device code, and the rest launches it.
"""
