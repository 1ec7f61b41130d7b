"""The files of a model that is a folder, or a name on the Hugging Face hub."""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from http import HTTPStatus
from pathlib import Path
from typing import Any

from diloco_cli.data.text import read_text
from diloco_cli.errors import InputError
from diloco_cli.wording import did_you_mean

_NAME = re.compile(r"(?P<repository>(\w[\w.-]*/)?\w[\w.-]*)(@(?P<revision>[\w./-]+))?", re.ASCII)
_FILE_SUFFIXES = ".json", ".jsonl", ".model", ".safetensors", ".parquet", ".csv", ".txt"


# By repository and revision. A branch can move between two downloads, so each stays where this process first found it.
_commits: dict[tuple[str, str], str] = {}


def fetch(model: str, file: str, local_only: bool = False) -> Path | None:
    """Returns the local path of one of the model's files, or None if the model has no such file.

    A download is kept in the hub's usual cache. If the hub cannot say whether there is such a file, this raises.
    """
    folder = Path(model).expanduser()
    if folder.is_dir() or local_only:
        path = folder / file
        return path if path.is_file() else None

    name = _NAME.fullmatch(model)
    if not name or folder.exists():
        raise InputError(f"{model} is neither a folder nor a name on the Hugging Face hub.{_similar(folder)}")
    if not name["revision"]:
        refuse_local_path(model, way_out=f"write {model}@main")
    from huggingface_hub import errors, hf_hub_download

    repository, revision = _located(model)
    if commit_of(model) and _is_known_to_be_absent(repository, file, revision):  # a commit never changes
        return None
    try:
        path = Path(hf_hub_download(repository, file, revision=revision))
    except errors.RemoteEntryNotFoundError:
        return None
    except errors.GatedRepoError:
        raise InputError(f"{model} is gated. Accept its terms on the Hugging Face hub, and set HF_TOKEN.") from None
    except Exception as error:  # the hub's, the network's and the disk's
        if _is_plain_404(error) or _is_known_to_be_absent(repository, file, revision):
            return None
        raise _unavailable(model, file, error) from None
    snapshot = path.parents[file.count("/")]  # the cache names this folder after the commit
    _commits.setdefault(_as_named(model), snapshot.name)
    return path


def fetch_optional(model: str, file: str) -> Path | None:
    """Fetches a file that a model may well lack. With HF_HUB_OFFLINE, it is taken to lack what the cache does."""
    if not is_folder(model) and _NAME.fullmatch(model) and _is_offline() and not is_at_hand(model, file):
        return None
    return fetch(model, file)


def commit_of(model: str) -> str | None:
    """Returns the commit from which this process fetches the model's files, or None before the first of them."""
    return _commits.get(_as_named(model))


@contextlib.contextmanager
def at_commits(commits: Iterable[tuple[str, str]]) -> Iterator[None]:
    """Has each of these models fetched from the commit that is paired with it, inside the block."""
    before = dict(_commits)
    _commits.update((_as_named(model), commit) for model, commit in commits)
    try:
        yield
    finally:
        _commits.clear()
        _commits.update(before)


def is_folder(model: str) -> bool:
    return Path(model).expanduser().is_dir()


def refuse_local_path(name: str, way_out: str) -> None:
    """Keeps a mistyped path from being sent to the hub, which could answer with a stranger's model."""
    path = Path(name)
    is_in_a_folder = len(path.parts) > 1 and (path.parts[0] == "runs" or Path(path.parts[0]).is_dir())
    looks_like_path = is_in_a_folder or path.suffix in _FILE_SUFFIXES
    if not path.exists() and looks_like_path:
        raise InputError(
            f"{name} looks like a path, and does not exist.{_similar(path)} "
            f"If you mean a name on the Hugging Face hub, {way_out}."
        )


def is_at_hand(model: str, file: str) -> bool:
    """Says whether the file is in the model's folder or in the hub's cache. It does not ask the hub."""
    from huggingface_hub import try_to_load_from_cache

    if is_folder(model):
        return fetch(model, file) is not None
    repository, revision = _located(model)
    return isinstance(try_to_load_from_cache(repository, file, revision=revision), str)


def read_matching(model: str, patterns: Sequence[str]) -> dict[str, bytes]:
    """Returns the contents, by name, of the model's files that match. Call it for a model that `fetch` has found."""
    try:
        folder = Path(model).expanduser() if is_folder(model) else _snapshot(model, patterns)
        paths = (path for pattern in patterns for path in folder.glob(pattern))
        return {str(path.relative_to(folder)): path.read_bytes() for path in paths}
    except Exception as error:  # the hub's, the network's and the disk's
        way_out = "" if is_folder(model) else _way_out()
        raise InputError(f"The files of {model} cannot be read: {_first_line(error)}.{way_out}") from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise InputError(f"{path} does not hold a JSON object.")
    return document


def _as_named(model: str) -> tuple[str, str]:
    """Returns the repository and the revision that a name on the hub has."""
    repository, _, revision = model.partition("@")
    return repository, revision or "main"


def _located(model: str) -> tuple[str, str]:
    """Returns the repository and the revision to ask the hub for, which is a commit once that is known."""
    repository, revision = _as_named(model)
    return repository, commit_of(model) or revision


def _snapshot(model: str, patterns: Sequence[str]) -> Path:
    """Downloads the model's files that match, and returns the cache's folder with them."""
    from huggingface_hub import errors, get_cached_repo_tree, list_repo_files, snapshot_download

    repository, revision = _located(model)
    if not _is_offline():
        # Unless the library has a list of the files, it takes whatever is in the cache for all of them in an outage.
        try:
            get_cached_repo_tree(repository, revision=revision)
        except errors.CachedRepoTreeNotFoundError:
            list_repo_files(repository, revision=revision)
    return Path(snapshot_download(repository, revision=revision, allow_patterns=list(patterns)))


def _is_offline() -> bool:
    from huggingface_hub import is_offline_mode

    return is_offline_mode()


def _unavailable(model: str, file: str, error: Exception) -> InputError:
    """Returns the error for a file that the hub has neither given nor denied having."""
    if commit_of(model) or is_at_hand(model, "config.json") or is_at_hand(model, "tokenizer.json"):
        return InputError(
            f"The Hugging Face hub cannot be asked for {file} of {model}: {_first_line(error)}.{_way_out()}"
        )
    hint = _similar(Path(model).expanduser())
    return InputError(
        f"{model} is no folder here.{hint} Nor can it be had from the Hugging Face hub: {_first_line(error)}."
    )


def _way_out() -> str:
    if _is_offline():
        return " Unset HF_HUB_OFFLINE to download it."
    return " Try again, or set HF_HUB_OFFLINE=1 if the hub's cache has all of the model."


def _first_line(error: Exception) -> str:
    first, _, _ = str(error).strip().partition("\n")
    return first.rstrip(".")


def _similar(folder: Path) -> str:
    """Returns a sentence that offers a neighbouring folder of a similar name, or "" if there is none."""
    neighbours = (path.name for path in folder.parent.glob("*") if path.is_dir())
    return did_you_mean(folder.name, neighbours, prefix=str(folder).removesuffix(folder.name))


def _is_plain_404(error: Exception) -> bool:
    """Says whether the server answered 404 without saying what is missing.

    A mirror need not send the header by which the hub's library knows that it is the file that is missing.
    """
    from huggingface_hub import errors

    cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else None
    return isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code == HTTPStatus.NOT_FOUND


def _is_known_to_be_absent(repository: str, file: str, revision: str | None) -> bool:
    """Says whether the cache remembers that the hub did not have the file. That works offline too."""
    from huggingface_hub import try_to_load_from_cache

    cached = try_to_load_from_cache(repository, file, revision=revision)
    # The answer is a path, None if the cache knows nothing, or else a marker for a file that is absent.
    return not isinstance(cached, str | None)
