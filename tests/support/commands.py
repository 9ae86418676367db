"""Runs the `vkq` command in this process."""

import json

from click.testing import CliRunner

from vkq.cli import main


def vkq(words, *others):
    return CliRunner().invoke(main, [*words.split(), *map(str, others)])


def result_of(*arguments):
    done = vkq(*arguments, "--json")
    assert done.exit_code == 0, done.output
    return json.loads(done.stdout)
