"""Lowers graphs to the SPIR-V kernels, which the Vulkan and Kompute backends share."""
