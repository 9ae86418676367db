"""Plots, which need the `plot` extra."""
