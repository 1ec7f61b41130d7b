import pytest

from diloco_cli.spec.checks.validation import validate
from diloco_cli.spec.hardware import Slice
from diloco_cli.spec.kernels import attention_kernels
from diloco_cli.spec.migrations import migrated
from diloco_cli.worker.rendezvous import largest_group
from support.specs import compose_afresh


def shape_of(*overrides):
    return compose_afresh("dry_run=true", *overrides).islands[0].shape


@pytest.mark.parametrize(
    ("name", "chips", "count", "hosts", "torus"),
    [
        ("v4-8", 4, 4, 1, "2x2x1"),
        ("v5p-128", 64, 64, 16, "4x4x4"),
        ("v5p-16", 8, 8, 2, "2x2x2"),
        ("v5e-1", 1, 1, 1, "1x1"),
        ("v6e-1", 1, 1, 1, "1x1"),
        ("v5e-8", 8, 8, 1, "2x4"),
        ("v6e-8", 8, 8, 1, "2x4"),
        ("v5litepod-16", 16, 16, 4, "4x4"),
        ("V6e-256", 256, 256, 64, "16x16"),
        ("tpu7x-32", 16, 32, 4, "2x2x4"),
    ],
)
def test_a_slices_name_gives_its_chips_devices_and_hosts(name, chips, count, hosts, torus):
    found = Slice.named(name)
    assert (found.chips, found.devices, found.hosts, found.torus_shape) == (chips, count, hosts, torus)


def test_eight_chips_can_be_two_hosts_as_they_were_in_the_first_format():
    spec = compose_afresh("dry_run=true", "topology=two_v5e", "topology.pools.small.accelerator=v6e-8")
    stored = validate(migrated(spec.model_dump(mode="json"), 1), needed=())
    assert [each.islands[0].shape.hosts for each in (spec, stored)] == [1, 2]
    assert largest_group(stored.islands[0].shape, [1]) == []


@pytest.mark.parametrize("topology", ["us_v5p", "us_mixed", "us_multislice", "two_v5e"])
def test_shipped_pools_are_in_regions_for_which_google_has_listed_their_chips(topology):
    listed = {
        "v5e": {"us-central1", "us-south1", "us-west1", "us-west4"},
        "v5p": {"us-central1", "us-east5", "us-south1", "europe-west4"},
        "v6e": {"us-central1", "us-east1", "us-east5", "us-south1", "europe-west4"},
    }
    pools = compose_afresh("dry_run=true", "+experiment=gemma12b", f"topology={topology}").pools
    assert [name for name, pool in pools.items() if pool.region not in listed[pool.slice.chip.name]] == []


def test_only_the_data_axis_crosses_slices_unless_the_mesh_is_declared_larger():
    shape = shape_of("+experiment=gemma27b_multislice")
    assert (shape.mesh.sizes, shape.hosts) == ({"data": 2, "expert": 1, "fsdp": 16, "context": 1, "tensor": 4}, 32)
    assert shape.across_slices == {"data": 2, "expert": 1, "fsdp": 1, "context": 1, "tensor": 1}
    wide = shape_of("model=gemma3_12b", "topology=two_v5e", "topology.pools.small.slices=4", "mesh.tensor=8")
    assert wide.across_slices == {"data": 2, "expert": 1, "fsdp": 1, "context": 1, "tensor": 2}


def test_pools_inherit_what_they_do_not_set():
    pools = "topology.pools={a:{count:2,accelerator:cpu-4},b:{count:1,accelerator:cpu-4,mesh:{tensor:2},batch_size:4}}"
    spec = compose_afresh("topology=fleet", pools, "failure.standby=1", "train.steps=10")
    found = [(island.shape.mesh.fsdp, island.shape.batch_size) for island in spec.islands]
    assert found == [(4, 8), (4, 8), (2, 4), (4, 8)]
    assert spec.budget == 10 * 20 * 64


def test_data_parallel_is_one_island_whose_data_axis_spans_the_rest():
    spec = compose_afresh(
        "method=data_parallel", "topology.count=3", "topology.devices=4", "topology.hosts=2", "mesh=fsdp_tp"
    )
    (shape,) = (island.shape for island in spec.islands)
    assert (shape.mesh.sizes, shape.hosts, shape.batch_size) == (
        {"data": 3, "expert": 1, "fsdp": 2, "context": 1, "tensor": 2},
        6,
        24,
    )


def test_a_smaller_mesh_keeps_tensor_parallelism_and_each_devices_work():
    shape = shape_of("topology.devices=8", "topology.hosts=4", "mesh=fsdp_tp")
    found = [(tuple(shape.on(hosts).mesh.sizes.values()), shape.on(hosts).batch_size) for hosts in (4, 3, 2, 1)]
    assert found == [((1, 1, 4, 1, 2), 8), ((3, 1, 1, 1, 2), 6), ((1, 1, 2, 1, 2), 4), ((1, 1, 1, 1, 2), 2)]
    assert largest_group(shape_of("topology.hosts=4", "mesh.fsdp=2", "mesh.tensor=2"), [0, 1, 3]) == [0, 1]
    assert largest_group(shape_of("topology.hosts=2", "mesh.tensor=2"), [1]) == []


def test_tpus_shrink_by_whole_slices():
    shape = shape_of("+experiment=gemma27b_multislice")
    assert largest_group(shape, [host for host in range(32) if host != 3]) == list(range(16, 32))
    assert largest_group(shape, range(8, 24)) == []
    assert (shape.on(16).slices, shape.on(16).mesh.data, shape.on(16).batch_size) == (1, 1, 128)


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("+experiment=gemma12b", "splash None"),
        ("+experiment=gemma12b train.seq_len=1000", "plain splash needs a train.seq_len that is a multiple"),
        ("+experiment=single_gpu", "cudnn None"),
        ("+experiment=single_gpu train.compute_dtype=float32", "blockwise cudnn needs train.compute_dtype"),
        ("+experiment=single_gpu topology.pools.gpu.accelerator=a100-1", "blockwise cudnn needs a head size"),
        ("+experiment=single_gpu topology.pools.gpu.accelerator=rtx5090-1", "blockwise cudnn needs a head size"),
        ("+experiment=single_gpu topology.pools.gpu.accelerator=b200-1", "cudnn None"),
        ("+experiment=gemma12b model=llama3_1b", "splash None"),
        ("+experiment=rented_gpus", "cudnn None"),
        ("seed=0", "plain None"),
    ],
)
def test_auto_takes_the_fastest_kernel_that_applies_and_says_why_not(overrides, words):
    spec = compose_afresh("dry_run=true", *overrides.split())
    shape = spec.islands[0].shape
    assert f"{attention_kernels.choose(spec, shape)} {attention_kernels.why_not_faster(spec, shape)}".startswith(words)
