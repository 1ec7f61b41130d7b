import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from diloco_cli.store.buckets.location import Bucket
from diloco_cli.weights.initial import InitialModel
from diloco_cli.worker import shared_download
from diloco_cli.worker.shared_download import download_together
from support.specs import make_spec

HOSTS = 3


@pytest.fixture
def on_each_host(monkeypatch):
    """Threads stand in for hosts. Returns each one's result, and how many bytes all of them have read."""
    own, barrier, parts, sizes, read = threading.local(), threading.Barrier(HOSTS, timeout=60), {}, [], Bucket.read

    def gather(part):
        parts[own.host] = part
        barrier.wait()
        gathered = np.stack([parts[host] for host in range(HOSTS)])
        barrier.wait()
        return gathered

    def counted(*arguments):
        sizes.append(len(content := read(*arguments)))
        return content

    def run(function):
        def as_host(host):
            own.host = host
            return function()

        with ThreadPoolExecutor(HOSTS) as threads, monkeypatch.context() as patch:
            patch.setattr(shared_download.jax, "process_count", lambda: HOSTS)
            patch.setattr(shared_download.jax, "process_index", lambda: own.host)
            patch.setattr(shared_download.multihost_utils, "process_allgather", gather)
            patch.setattr(shared_download, "_EXCHANGE_BYTES", 1000)
            patch.setattr(Bucket, "read", counted)
            return list(threads.map(as_host, range(HOSTS))), sum(sizes)

    return run


@pytest.mark.parametrize("size", [None, 0, 1, 13, 1008, 2501])
def test_each_host_gets_the_whole_file_and_the_bucket_sends_it_once(size, on_each_host, tmp_path):
    file, content = Bucket(f"memory://{tmp_path.name}/file"), None if size is None else os.urandom(size)
    if content is not None:
        file.write(content)
    assert on_each_host(lambda: download_together(file)) == ([content] * HOSTS, size or 0)


def test_the_starting_weights_are_downloaded_once_for_an_island(on_each_host, tmp_path):
    initial = InitialModel(Bucket(f"memory://{tmp_path.name}/init"), make_spec(), download_together)
    initial.stage([])
    weight = next(iter(initial.weights.values()))
    arrays, downloaded = on_each_host(lambda: initial.read(weight.name))
    assert [each.shape for each in arrays] == [weight.shape] * HOSTS
    assert downloaded == initial.folder.entries()[f"{weight.name}.npy"]
