"""The work that a GPU is given changes only on purpose.

After a change to kernels or to their choice, compare the two commits' dumps (see task_dump.py),
and then run `make baseline`.
"""

import json

import pytest

from task_dump import DIGESTS, cases, digest, dump

PINNED = json.loads(DIGESTS.read_text())


def test_every_case_is_pinned():
    assert sorted(cases()) == sorted(PINNED)


@pytest.mark.parametrize("case", PINNED)
def test_steps_have_the_pinned_tasks(case):
    assert digest(dump(case)) == PINNED[case]
