"""The files of a model that is a folder, or a name on the Hugging Face hub."""

import json
import re
from collections.abc import Sequence
from http import HTTPStatus
from pathlib import Path
from typing import Any

from diloco_cli.data.text import read_text
from diloco_cli.errors import InputError
from diloco_cli.wording import did_you_mean

_NAME = re.compile(r"(?P<repository>(\w[\w.-]*/)?\w[\w.-]*)(@(?P<revision>[\w./-]+))?", re.ASCII)
_FILE_SUFFIXES = ".json", ".jsonl", ".model", ".safetensors", ".parquet", ".csv", ".txt"


def fetch(model: str, file: str, local_only: bool = False) -> Path | None:
    """Returns the local path of one of the model's files, or None if the model has no such file.

    A download is kept in the hub's usual cache.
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

    try:
        return Path(hf_hub_download(name["repository"], file, revision=name["revision"]))
    except errors.RemoteEntryNotFoundError:
        return None
    except errors.GatedRepoError:
        raise InputError(f"{model} is gated. Accept its terms on the Hugging Face hub, and set HF_TOKEN.") from None
    except Exception as error:  # the hub's, the network's and the disk's
        if _is_plain_404(error) or _is_known_to_be_absent(name["repository"], file, name["revision"]):
            return None
        cause = str(error).strip().splitlines()[0]
        raise InputError(
            f"{model} is no folder here.{_similar(folder)} Nor can it be had from the Hugging Face hub: {cause}"
        ) from None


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
    repository, _, revision = model.partition("@")
    return isinstance(try_to_load_from_cache(repository, file, revision=revision or None), str)


def read_matching(model: str, patterns: Sequence[str]) -> dict[str, bytes]:
    """Returns the contents, by name, of the model's files that match. Call it for a model that `fetch` has found."""
    from huggingface_hub import snapshot_download

    try:
        folder = Path(model).expanduser()
        if not folder.is_dir():
            repository, _, revision = model.partition("@")
            folder = Path(snapshot_download(repository, revision=revision or None, allow_patterns=list(patterns)))
        paths = (path for pattern in patterns for path in folder.glob(pattern))
        return {str(path.relative_to(folder)): path.read_bytes() for path in paths}
    except Exception as error:  # the hub's, the network's and the disk's
        raise InputError(f"The files of {model} cannot be read: {str(error).strip().splitlines()[0]}") from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise InputError(f"{path} does not hold a JSON object.")
    return document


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
