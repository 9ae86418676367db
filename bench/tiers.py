"""Decode speed of the portable tier alone, beside the tiers that the device would use.

    python bench/tiers.py

docs/results.md has the results.
"""

import json

import click
from json_output import vkq_json
from results_page import table

from vkq.tools.random_weights import SHAPES

PROFILES = {
    "portable": ["--profile", "portable"],
    "floor": ["--profile", "android-baseline"],
    "default": [],
}
COLUMNS = {
    "Mode": "{mode}",
    "Portable": "{portable:,.1f}",
    "Portable, at the floor": "{floor:,.1f}",
    "Default": "{default:,.1f}",
}


@click.command(help=__doc__)
@click.option("--shape", type=click.Choice(list(SHAPES)), default="llama-8b")
@click.option("--mode", "modes", multiple=True, default=["binary", "ternary", "quaternary"])
@click.option("--device", help="An index or part of a name, from `vkq devices`.")
@click.option("--tokens", "-n", default=128)
@click.option("--repeats", "-r", default=9, help="Runs to take the median of, after warming up.")
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
def main(
    shape: str, modes: list[str], device: str | None, tokens: int, repeats: int, as_json: bool
) -> None:
    common = [
        "--backend",
        "vulkan",
        "--shape",
        shape,
        "--head-bits",
        "4",
        "-p",
        "0",
        "-n",
        str(tokens),
    ]
    common += ["-r", str(repeats), *(["--device", device] if device else [])]
    rows = [{"mode": mode} for mode in modes]
    for row in rows:
        for name, profile in PROFILES.items():
            result = vkq_json("bench", "model", *common, "--mode", row["mode"], *profile)
            row[name] = result["decode_tokens_per_s"]
    if as_json:
        click.echo(json.dumps({"device": result["device"], "rows": rows}))
    else:
        click.echo(table(rows, COLUMNS))
        click.echo(f"\nTokens/s of {shape} on {result['device']}, medians of {repeats}.")


if __name__ == "__main__":
    main()
