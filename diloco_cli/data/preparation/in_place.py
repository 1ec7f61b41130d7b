"""Lists tokens that are read where they lie, in a folder that holds only a manifest and the tokenizer."""

import functools
import posixpath
from collections.abc import Sequence

from msgspec.structs import replace

from diloco_cli.data.files import File, for_each_file
from diloco_cli.data.manifest import Counts, Shard, digest_of
from diloco_cli.data.readers import token_files
from diloco_cli.data.shards import TokenShards
from diloco_cli.data.tokenizer import Tokenizer
from diloco_cli.errors import InputError
from diloco_cli.spec.data import TokenData


def of_files(files: Sequence[File], data: TokenData, tokenizer: Tokenizer) -> tuple[list[Shard], Counts]:
    """Returns a shard for each of another tool's files of ids, and their counts. It reads only how each begins."""
    listed = for_each_file(functools.partial(_of_file, data=data, tokenizer=tokenizer), files)
    return [shard for shard, _ in listed if shard.tokens], sum((counts for _, counts in listed), Counts())


def _of_file(file: File, data: TokenData, tokenizer: Tokenizer) -> tuple[Shard, Counts]:
    layout, first_ids = token_files.examine(file, data, tokenizer)
    digest = digest_of(first_ids.astype("<u4").tobytes())
    shard = Shard(layout.ids, digest, file.path, layout.dtype.str, layout.offset, id_limit=tokenizer.full_size)
    highest_id = int(first_ids.max(initial=0))
    counts = Counts(files=1, documents=layout.documents, characters=file.size, highest_id=highest_id)
    counts.formats[layout.label] = 1
    # With documents this short on average, the first ids are all but sure to hold a boundary.
    has_short_documents = layout.ids < layout.documents * len(first_ids) / 8
    if has_short_documents and tokenizer.start not in first_ids:
        counts.warn(
            f"{file.path} seems to have no {tokenizer.start_spelling} between its documents, so attention crosses "
            "them. If another token divides them, name it with data.document_token."
        )
    return shard, counts


def of_folders(manifests: Sequence[File], tokenizer: Tokenizer) -> tuple[list[Shard], Counts, int | None]:
    """Returns the shards of prepared folders as those of one, their counts, and the length that they are packed for."""
    folders = for_each_file(TokenShards, [posixpath.dirname(manifest.path) for manifest in manifests])
    first = folders[0]
    by_fingerprint: dict[str, TokenShards] = {}
    for folder in folders:
        manifest = folder.manifest
        twin = by_fingerprint.setdefault(manifest.fingerprint, folder)
        if twin is not folder:
            raise InputError(f"{folder.folder} has the same tokens as {twin.folder}. Leave one of them out.")
        if manifest.tokenizer_fingerprint != tokenizer.fingerprint:
            raise InputError(f"{folder.folder} was prepared with {manifest.tokenizer}, not {tokenizer.name}.")
        if _kind_of(folder) != _kind_of(first):
            raise InputError(
                f"{folder.folder} holds {_kind_of(folder)}, and {first.folder} {_kind_of(first)}. A run takes one kind."
            )
    shards = [
        replace(shard, path=folder.file_of(shard).path, dtype=shard.dtype or folder.manifest.dtype)
        for folder in folders
        for shard in folder.manifest.shards
    ]
    return shards, sum((folder.manifest.counts for folder in folders), Counts()), first.manifest.seq_len


def _kind_of(folder: TokenShards) -> str:
    manifest = folder.manifest
    if not manifest.seq_len:
        return "plain text"
    return f"{'pairs' if manifest.counts.pairs else 'conversations'} for train.seq_len={manifest.seq_len}"
