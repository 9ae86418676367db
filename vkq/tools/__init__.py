"""Tuning, profiling, inspection, plots and benchmarks."""
