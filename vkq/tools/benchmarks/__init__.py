"""The experiments behind `vkq bench`."""

# The modes that benchmarks and the tuner cover by default. `--help` imports this, so keep it light.
FOUR_PIPELINES = ("binary", "ternary", "quaternary", "bipolar4")
