"""The experiments behind `vkq bench`."""
