"""Measures where a step's time goes."""
