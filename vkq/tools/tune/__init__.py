"""Checks and times single matmuls, to find the fastest kernel for each."""
