"""Reads the log that an offline W&B run leaves: protobuf records in LevelDB's log format."""

import json
import struct
from types import SimpleNamespace

from wandb.proto.wandb_internal_pb2 import Record

BLOCK, HEADER = 32768, 7
WHOLE, LAST = 1, 4


def records(path):
    data, position, pending = path.read_bytes(), HEADER, b""
    while position + HEADER <= len(data):
        if BLOCK - position % BLOCK < HEADER:
            position += BLOCK - position % BLOCK
            continue
        _, length, kind = struct.unpack_from("<IHB", data, position)
        pending += data[position + HEADER : position + HEADER + length]
        position += HEADER + length
        if kind in (WHOLE, LAST):
            yield Record.FromString(pending)
            pending = b""


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def read_offline_run(directory):
    (path,) = directory.glob("wandb/offline-run-*/*.wandb")
    by_kind = {}
    for record in records(path):
        kind = record.WhichOneof("record_type")
        by_kind.setdefault(kind, []).append(getattr(record, kind or "uuid"))
    return SimpleNamespace(
        name=by_kind["run"][0].display_name,
        group=by_kind["run"][0].run_group,
        alerts=[alert.title for alert in by_kind.get("alert", [])],
        config=values(by_kind["run"][0].config.update),
        rows=[values(history.item) for history in by_kind.get("history", [])],
        exit_code=by_kind["exit"][0].exit_code,
    )
