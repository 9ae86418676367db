"""The Python API: `load`, `Model` and `matmul`."""
