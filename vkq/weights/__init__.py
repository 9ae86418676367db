"""The weight format: modes, packing and input transforms. NumPy only."""
