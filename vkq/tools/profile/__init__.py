"""Measures where a step's time goes."""


def can_profile(backend: object) -> bool:
    """Whether a backend lends out workspaces, in which waves run between device timestamps."""
    return hasattr(backend, "workspace")
