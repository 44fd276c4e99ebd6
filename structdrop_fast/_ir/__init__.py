"""The fused op, which describes every kernel of this package, and the tables that its steps refer to."""
