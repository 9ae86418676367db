"""The names and addresses of models on the Hugging Face hub, as people paste them."""

import re
from dataclasses import dataclass
from pathlib import PureWindowsPath
from urllib.parse import parse_qs, unquote

from vkq.checkpoints.gguf_choice import is_gguf
from vkq.errors import ModelError

_ID = r"(?P<repo>(?:\w[\w.-]*/)?\w[\w.-]*)"
_REVISION = r"refs/(?:pr|convert)/[\w.-]+|[^/:@]+"
_NAME = re.compile(rf"{_ID}(?:@(?P<revision>[^:@]+))?(?::(?P<choice>.*))?", re.ASCII | re.DOTALL)
_SITE = re.compile(r"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/", re.IGNORECASE)
_PAGE = re.compile(rf"{_ID}/(?:blob|resolve|raw|tree)/(?P<revision>{_REVISION})(?P<path>/.*)?")
_URI = re.compile(rf"(?:models/)?{_ID}(?:@(?P<revision>{_REVISION}))?(?P<path>[/:].*)?")
_FOLDER_FILES = ".json", ".safetensors", ".md", ".jinja", ".txt", ".model"


@dataclass(frozen=True)
class HubName:
    repo: str
    revision: str | None = None
    choice: str = ""  # of a GGUF model: its file, its folder, or its type, such as Q4_K_M

    def __str__(self) -> str:
        revision = f"@{self.revision}" if self.revision else ""
        return self.repo + revision + (f":{self.choice}" if self.choice else "")


def parse_name(model: str) -> HubName | None:
    """The name that this spells, or None if it can only be a path."""
    if site := _SITE.match(model):
        return _from_address(model, model[site.end() :], _PAGE)
    if model.startswith("hf://"):
        return _from_address(model, model.removeprefix("hf://"), _URI)
    if re.match(r"[a-z]{2,}://", model):
        raise ModelError(f"{model} is not on Hugging Face: download it, and give its path")
    found = _NAME.fullmatch(model)
    if not found or (found["choice"] is None and is_gguf(model)):
        return None
    if found["choice"] is not None and "/" not in found["repo"]:
        if len(found["repo"]) == 1:  # a drive
            return None
        raise ModelError(f"{model} has no owner: give a Hugging Face id, as in owner/repo:Q4_K_M")
    return _checked(found["repo"], found["revision"], found["choice"])


def _from_address(model: str, rest: str, form: re.Pattern[str]) -> HubName:
    rest, _, query = rest.partition("#")[0].partition("?")
    rest = rest.rstrip("/")
    if rest.split("/")[0] not in ("datasets", "spaces", "collections", "buckets"):
        shown = parse_qs(query).get("show_file_info", [None])[0]  # a file that the page has open
        if found := _NAME.fullmatch(rest) if form is _PAGE else None:
            return _checked(found["repo"], found["revision"], found["choice"] or shown)
        if found := form.fullmatch(rest) or (_URI.fullmatch(rest) if is_gguf(rest) else None):
            path = shown or unquote(found["path"] or "")[1:]
            if "/" not in path and path.endswith(_FOLDER_FILES):  # these stand for the repository
                path = ""
            return _checked(found["repo"], unquote(found["revision"] or ""), path or None)
    raise ModelError(f"{model} is not the address of a model, or of one of its files")


def _checked(repo: str, revision: str | None, choice: str | None) -> HubName:
    if choice and not revision and not is_gguf(choice):
        choice, _, revision = choice.partition("@")  # the revision may also come last
    if choice is not None and (not choice or _leaves_its_folder(choice)):
        raise ModelError(
            f"{choice!r} is not the name of a GGUF file in a repository, nor its type: "
            f"give one as in {repo}:Q4_K_M or {repo}:model-Q4_0.gguf"
        )
    if revision and _leaves_its_folder(revision):
        raise ModelError(f"{revision!r} is not a revision: give a branch, a tag or a commit")
    # Ollama's "latest" chooses nothing.
    chosen = "" if choice in (None, "latest") else str(choice)
    return HubName(repo, None if revision in ("", "main") else revision, chosen)


def _leaves_its_folder(name: str) -> bool:
    path = PureWindowsPath(name)  # knows both separators, and drives
    return bool(path.anchor) or ".." in path.parts or "\0" in name
