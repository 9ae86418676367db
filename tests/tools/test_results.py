"""The results page is what bench/results.py writes, and the docs agree with the repository."""

import importlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import click
import pytest

from environment import ROOT
from vkq.cli import main

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
SOURCES = [
    path
    for folder in ("vkq", "bench", "scripts", "tests")
    for path in (ROOT / folder).rglob("*.py")
] + [ROOT / "Makefile"]


@pytest.fixture
def results(monkeypatch: pytest.MonkeyPatch) -> ModuleType:
    monkeypatch.syspath_prepend(ROOT / "bench")
    return importlib.import_module("results")


def read(path: Path) -> str:
    return path.read_text(encoding="utf-8")


def prose(page: Path) -> str:
    return re.sub(r"^```.*?^```", "", read(page), flags=re.DOTALL | re.MULTILINE)


def links(page: Path) -> Iterator[tuple[Path, str]]:
    """The file and the anchor of each link within the repository."""
    for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        name, _, anchor = target.partition("#")
        yield (page.parent / name).resolve() if name else page, anchor


def anchors(page: Path) -> set[str]:
    titles = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def option_names(command: click.Command) -> Iterator[str]:
    for parameter in command.params:
        yield from (name for name in parameter.opts if name.startswith("-"))
    for child in getattr(command, "commands", {}).values():
        yield from option_names(child)


def test_the_pages_are_what_the_script_writes(results: ModuleType) -> None:
    for path, text in results.rendered_pages().items():
        assert read(path) == text, "run python bench/results.py"


def test_every_benchmark_has_a_record_and_every_record_is_shown(results: ModuleType) -> None:
    names = {path.stem for path in results.RECORDS.glob("*.json")}
    assert names >= results.BENCHMARKS.keys()
    assert names == set(
        re.findall(r"^\*`([\w-]+)`: ", read(ROOT / "docs/results.md"), re.MULTILINE)
    )


def test_a_record_says_how_it_was_measured(
    results: ModuleType, monkeypatch: pytest.MonkeyPatch
) -> None:
    printed = {"device": "an abacus", "decode_tokens_per_s": 0.5}
    monkeypatch.setattr("results_suite.vkq_json", lambda *arguments: printed)
    record = json.loads(results.record_text(results.measure("cpu", results.Inputs(), None, "abc")))
    assert record.pop("commands")[0].startswith("vkq bench model ")
    assert record == {
        "hardware": "an abacus",
        "commit": "abc",
        "carried_over": False,
        "rows": [printed],
    }


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_links_resolve(page: Path) -> None:
    for path, anchor in links(page):
        assert path.exists()
        assert not anchor or anchor in anchors(path), f"{path.name} has no #{anchor}"


def test_the_readme_lists_every_page() -> None:
    assert {path for path, _ in links(PAGES[0])} >= set(PAGES[1:])


def test_pages_that_the_code_names_exist() -> None:
    named = {name for path in SOURCES for name in re.findall(r"docs/[\w/-]+\.md", read(path))}
    assert not {name for name in named if not (ROOT / name).exists()}


def test_paths_that_the_pages_name_exist() -> None:
    pattern = r"(?<![\w/])(?:vkq|bench|tests|scripts)/[\w/.-]*\w"
    named = {name for page in PAGES for name in re.findall(pattern, read(page))}
    assert not {name for name in named if "NAME" not in name and not (ROOT / name).exists()}


def test_the_commands_page_has_every_option() -> None:
    listed = set(re.findall(r"`(?:vkq )?(--?[\w-]+)", read(ROOT / "docs/reference/commands.md")))
    assert not set(option_names(main)) - listed


def test_the_architecture_example_quotes_the_code() -> None:
    code = read(ROOT / "vkq/models/granite.py") + read(ROOT / "tests/support/tiny_models.py")
    page = read(ROOT / "docs/internals/adding-an-architecture.md")
    for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        assert block in code
