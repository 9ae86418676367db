"""A model as data: its ops, what each means, and the passes that rewrite them."""
