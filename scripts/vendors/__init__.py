"""Compiles vkq's pipelines with Mesa's drivers and no GPU. check_vendors.py is its command."""
