"""The memory of `diloco data prepare` for one file of each format, at two sizes; and files that expand without end."""

import csv
import gzip
import itertools
import json
import time

import numpy as np
import pyarrow
import pyarrow.feather
import pyarrow.parquet

from benchmarks.watching import Watch
from support.command import Background

MEGABYTES, DOCUMENT = (50, 500), 2000
CAPPED = "prlimit", "--data=1500000000"


def documents(megabytes):
    letters = np.frombuffer(b'abcdefghijklmnopqrstuvwxyz     ,"\n', np.uint8)
    text = np.random.default_rng(0).choice(letters, 10**7).tobytes().decode()
    starts = (number * 2003 % (len(text) - DOCUMENT) for number in range(megabytes * 10**6 // DOCUMENT))
    return (text[start : start + DOCUMENT] for start in starts)


def write_lines(path, lines):
    with path.open("w") as file:
        file.writelines(lines)


def write_csv(path, texts):
    with path.open("w") as file:
        csv.writer(file).writerows(itertools.chain([("id", "text")], enumerate(texts)))


def write_arrow(path, texts, **settings):
    pyarrow.feather.write_feather(pyarrow.table({"text": list(texts)}), path, **settings)


def as_ids(texts):
    return np.frombuffer("".join(texts).encode(), np.uint8)[::2].astype("<u2")


WRITERS = {
    "txt": write_lines,
    "jsonl": lambda path, texts: write_lines(path, (json.dumps({"text": each}) + "\n" for each in texts)),
    "json": lambda path, texts: path.write_text(json.dumps([{"text": each} for each in texts])),
    "csv": write_csv,
    "parquet": lambda path, texts: pyarrow.parquet.write_table(pyarrow.table({"text": list(texts)}), path),
    "arrow": lambda path, texts: write_arrow(path, texts, compression="uncompressed", chunksize=10**9),
    "feather": lambda path, texts: write_arrow(path, texts, compression="zstd", chunksize=5000),
    "bin": lambda path, texts: as_ids(texts).tofile(path),
    "npy": lambda path, texts: np.save(path, as_ids(texts)),
}


def prepare(path, prefix=()):
    kind, out = "tokens" if path.suffix in (".bin", ".npy") else "text", path.with_name("out")
    arguments = f"data={kind}", f"data.paths={path}", "data.tokenizer=bytes", "--out", out
    with Background(out, "data", "prepare", *arguments, prefix=prefix) as run, Watch(run) as watch:
        code = run.wait()
    for file in (path, *out.iterdir()):
        file.unlink()
    return code, run.output, watch


def measure(scratch):
    for extension, write in WRITERS.items():
        watches = []
        for megabytes in MEGABYTES:
            write(path := scratch / f"data.{extension}", documents(megabytes))
            code, output, watch = prepare(path)
            assert code == 0, output
            watches.append(watch)
        small, large = watches
        yield f"{extension}: {small.peak / 1e6:.0f} MB of memory, and {large.peak / 1e6:.0f} MB for ten times as much"
    for extension, start in {"txt": b"", "jsonl": b'{"text": "', "json": b'["', "csv": b'text\n"'}.items():
        (path := scratch / f"bomb.{extension}.gz").write_bytes(
            gzip.compress(start) + gzip.compress(b"a" * 10**8) * 1000
        )
        yield refusal(path)
    write_arrow(path := scratch / "bomb.feather", ["a" * 10**6] * 1900, compression="zstd")
    yield refusal(path)


def refusal(path):
    began = time.monotonic()
    code, output, watch = prepare(path, CAPPED)
    assert code == 2, output
    cause = output.partition(": ")[2].partition(".")[0]
    return f"{path.name}: refused after {time.monotonic() - began:.1f} s and {watch.peak / 1e6:.0f} MB ({cause})"
