"""Downloads from the Hugging Face hub. A cached model opens without the network."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath

from vkq.checkpoints import hub_cache
from vkq.checkpoints.gguf_choice import choose_gguf, gguf_models, is_gguf
from vkq.checkpoints.hub_names import HubName
from vkq.checkpoints.safetensors.folder import SMALL_FILES
from vkq.checkpoints.safetensors.shards import Fetch
from vkq.checkpoints.safetensors.vocabulary_files import VOCABULARY_FILES
from vkq.errors import ModelError

_ANSWER_SECONDS = 30

_log = logging.getLogger(__name__)

Found = tuple[HubName, Path, Fetch]


def download(name: HubName, update: bool = False) -> Found:
    """The name with its whole choice, its folder or GGUF file, and a way to fetch the rest.

    Unless it is to `update` the model, it does not ask the hub about one that is cached.
    """
    if not update and (found := _cached(name)):
        return found
    if is_gguf(name.choice):
        with suppress(ModelError):  # only the note needs the list, and the download says more
            _list_files(name)
        return _in_gguf(name, _download_gguf(name))
    files = _list_files(name)
    if not name.choice and (_has_safetensors(files) or not gguf_models(files)):
        return _in_folder(name, _snapshot(name, files))
    name = _chosen(name, files)
    return _in_gguf(name, _download_gguf(name))


def _cached(name: HubName) -> Found | None:
    with _explained(name, name.choice):
        cached = hub_cache.cached_files(name)
    if not name.choice and "config.json" in cached:
        folder = cached["config.json"].parent
        if _has_small_files(folder):
            return _in_folder(name, folder)
    noted = hub_cache.noted_files(name)
    if not is_gguf(name.choice) and (name.choice or not _has_safetensors(noted)):
        with suppress(ModelError):  # the repository may have changed since
            name = _chosen(name, noted)
    is_cached = is_gguf(name.choice) and name.choice in cached
    return _in_gguf(name, cached[name.choice]) if is_cached else None


def _chosen(name: HubName, files: list[str]) -> HubName:
    whole = replace(name, choice="")
    return replace(name, choice=choose_gguf(files, name.choice, str(whole), f"{whole}:"))


def _has_safetensors(files: list[str]) -> bool:
    """Repositories of GGUF files often have a config.json too, so that does not tell."""
    weights = (name for name in files if name.endswith(".safetensors") and "/" not in name)
    return "config.json" in files and any(weights)


def _list_files(name: HubName) -> list[str]:
    """The repository's files. If the hub does not say, those that are cached."""
    from huggingface_hub import errors, model_info

    with _explained(name, name.choice):
        try:
            # Unlike `list_repo_files`, this does not retry for half a minute with no network.
            info = model_info(name.repo, revision=name.revision, timeout=_ANSWER_SECONDS)
        except Exception as error:
            if known := hub_cache.cached_files(name):
                _log.warning("cannot ask the hub about %s, so only its cached files count", name)
                return hub_cache.noted_files(name) or list(known)
            if isinstance(error, errors.HfHubHTTPError | errors.HFValidationError):
                raise
            raise errors.LocalEntryNotFoundError(name.repo) from error
    files = [file.rfilename for file in info.siblings or []]
    hub_cache.write_note(name, files)
    return files


def _in_folder(name: HubName, folder: Path) -> Found:
    return name, folder, partial(_fetch, name, folder)


def _in_gguf(name: HubName, path: Path) -> Found:
    """The other parts of a split model go beside the file."""
    inside = PurePosixPath(name.choice)
    folder = path.parents[len(inside.parts) - 1]
    return name, path, lambda part: _fetch(name, folder, str(inside.with_name(part)))


def _download_gguf(name: HubName) -> Path:
    from huggingface_hub import hf_hub_download

    file = str(PurePosixPath(name.choice))
    with _explained(name, file):
        if file not in hub_cache.cached_files(name):
            _require_network(name, file)
        return Path(hf_hub_download(name.repo, file, revision=name.revision))


def _snapshot(name: HubName, files: list[str]) -> Path:
    """The repository's folder in the cache, with all that vkq reads except perhaps the weights.

    `snapshot_download` would list the files again, in a way that some mirrors do not answer.
    """
    from huggingface_hub import hf_hub_download
    from huggingface_hub.utils import filter_repo_objects

    if "config.json" not in files:
        raise ModelError(
            f"{name} has no config.json: use a repository with a safetensors or GGUF model"
        )
    with _explained(name, "config.json"):
        folder = Path(hf_hub_download(name.repo, "config.json", revision=name.revision)).parent
    wanted = [*SMALL_FILES, *(() if "tokenizer.json" in files else VOCABULARY_FILES)]
    for file in filter_repo_objects(files, allow_patterns=wanted):
        _fetch(name, folder, file)
    return folder


def _fetch(name: HubName, folder: Path, file: str) -> None:
    """Adds a file to a snapshot."""
    from huggingface_hub import hf_hub_download

    with _explained(name, file):
        hf_hub_download(name.repo, file, revision=folder.name)


def _require_network(name: HubName, file: str) -> None:
    """Tries the hub once. A download would retry for half a minute before it gave up."""
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

    url = hf_hub_url(name.repo, file, revision=name.revision)
    try:
        get_hf_file_metadata(url)
    except errors.HfHubHTTPError:
        pass  # the hub answered, and the download will say what is wrong
    except Exception as error:
        raise errors.LocalEntryNotFoundError(url) from error


def _has_small_files(folder: Path) -> bool:
    # Weights are fetched last. Another program, though, may have left out the tokenizer.
    has_vocabulary = any((folder / name).exists() for name in ("tokenizer.json", *VOCABULARY_FILES))
    return has_vocabulary and any(folder.glob("*.safetensors"))


@contextmanager
def _explained(model: HubName, name: str) -> Iterator[None]:
    from huggingface_hub import errors

    repo = model.repo
    if re.search(r"[\x00-\x1f\x7f-\x9f]", name):  # the hub's progress bar would print it raw
        raise ModelError(f"{repo} has a control character in the name {name!r}: use another file")
    try:
        yield
    except errors.GatedRepoError:
        raise ModelError(
            f"{repo} is gated: accept its terms on the hub, then run `hf auth login`"
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise ModelError(
            f"{repo} is neither a folder nor a model on the hub: "
            "check the spelling, or run `hf auth login` if it is private"
        ) from None
    except errors.RevisionNotFoundError:
        raise ModelError(
            f"{repo} has no revision {model.revision or 'main'}: "
            "give one of its branches, tags or commits after @"
        ) from None
    except errors.RemoteEntryNotFoundError:
        if is_gguf(name):
            raise ModelError(f"{repo} has no {name}: check its list of files on the hub") from None
        raise ModelError(
            f"{repo} has no {name}: use a repository with safetensors weights "
            "(pickled ones can run code, and are never loaded), or its GGUF version"
        ) from None
    except errors.LocalEntryNotFoundError as error:
        raise ModelError(
            f"{model} is not a folder, is not cached, and cannot be downloaded "
            f"({_first_line(error.__cause__ or error)}): "
            "check the name and the network, and unset HF_HUB_OFFLINE"
        ) from None
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        cure = (
            "check the name, or run `hf auth login`" if status in (401, 403) else "try again later"
        )
        raise ModelError(f"the hub refused {repo} with status {status}: {cure}") from None
    except Exception as error:  # the hub's transports share no base class
        raise ModelError(
            f"downloading {repo} failed ({_first_line(error)}): "
            "check the network and the free disk space, then try again"
        ) from error


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
