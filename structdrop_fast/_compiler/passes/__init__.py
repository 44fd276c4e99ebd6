"""Rewrites of a graph, in the order that `plan.Plan` applies them."""
