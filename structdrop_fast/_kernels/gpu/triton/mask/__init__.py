"""The kernels that draw and apply masks."""
