"""Downloads from the Hugging Face hub. A cached model opens without the network."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath, PureWindowsPath

from vkq.checkpoints.safetensors.shards import INDEX, Fetch
from vkq.checkpoints.safetensors.tokenizer_files import TOKENIZER_FILES
from vkq.errors import ModelError


def is_id(model: str) -> bool:
    return re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", model, re.ASCII) is not None


def split_gguf_id(model: str) -> tuple[str, str] | None:
    """The repository and the file of `owner/repo:file.gguf`."""
    repo, colon, name = model.partition(":")
    if not (colon and "/" in repo and is_id(repo)):
        return None
    path = PureWindowsPath(name)  # knows both separators, and drives
    if path.suffix.lower() != ".gguf" or path.anchor or ".." in path.parts or "\0" in name:
        raise ModelError(
            f"{name!r} is not the name of a GGUF file in a repository: "
            f"give the whole name, as in {repo}:model-Q4_0.gguf"
        )
    return repo, name


def gguf_file(repo: str, name: str) -> tuple[Path, Fetch]:
    """The file in the cache, and a way to put the other parts of a split model beside it."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    inside = PurePosixPath(name)
    with _explained(repo, name):
        cached = try_to_load_from_cache(repo, str(inside))
        if not isinstance(cached, str):
            _require_network(repo, str(inside))
        path = Path(cached if isinstance(cached, str) else hf_hub_download(repo, str(inside)))
    folder = path.parents[len(inside.parts) - 1]
    return path, lambda part: fetch(repo, folder, str(inside.with_name(part)))


def snapshot(repo: str) -> Path:
    """The repository's folder in the cache, with all that vkq reads except perhaps the weights."""
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    with _explained(repo, "config.json"):
        cached = try_to_load_from_cache(repo, "config.json")
        if isinstance(cached, str) and _has_small_files(Path(cached).parent):
            return Path(cached).parent
        folder = snapshot_download(repo, allow_patterns=["config.json", INDEX, *TOKENIZER_FILES])
    if not Path(folder, "config.json").exists():
        raise ModelError(
            f"{repo} has no config.json: use a repository with a safetensors model, "
            f"or name a GGUF file, as in {repo}:model-Q4_0.gguf"
        )
    return Path(folder)


def fetch(repo: str, folder: Path, name: str) -> None:
    """Add a file to a snapshot."""
    from huggingface_hub import hf_hub_download

    with _explained(repo, name):
        hf_hub_download(repo, name, revision=folder.name)


def _require_network(repo: str, name: str) -> None:
    """Tries the hub once. A download would retry for half a minute before it gave up."""
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

    url = hf_hub_url(repo, name)
    try:
        get_hf_file_metadata(url)
    except errors.HfHubHTTPError:
        pass  # the hub answered, and the download will say what is wrong
    except Exception as error:
        raise errors.LocalEntryNotFoundError(url) from error


def _has_small_files(folder: Path) -> bool:
    # Weights are fetched last. Another program, though, may have left out the tokenizer.
    return any(folder.glob("*.safetensors")) and (folder / "tokenizer.json").exists()


@contextmanager
def _explained(repo: str, name: str) -> Iterator[None]:
    from huggingface_hub import errors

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
    except errors.RemoteEntryNotFoundError:
        if name.lower().endswith(".gguf"):
            raise ModelError(f"{repo} has no {name}: check its list of files on the hub") from None
        raise ModelError(
            f"{repo} has no {name}: use a repository with safetensors weights "
            f"(pickled ones can run code, and are never loaded), or give {repo}:FILE.gguf"
        ) from None
    except errors.LocalEntryNotFoundError as error:
        raise ModelError(
            f"{repo} is not a folder, is not cached, and cannot be downloaded "
            f"({_first_line(error.__cause__ or error)}): "
            "check the name and the network, and unset HF_HUB_OFFLINE"
        ) from None
    except Exception as error:  # the hub's transports share no base class
        raise ModelError(
            f"downloading {repo} failed ({_first_line(error)}): "
            "check the network and the free disk space, then try again"
        ) from error


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
