from diloco_cli.spec.hardware import CHIPS
from diloco_cli.spec.kernels.compiler_flags import compiler_environment


def flags(chip, variable, own="", is_deterministic=False):
    return compiler_environment(CHIPS[chip], is_deterministic, {variable: own})[variable].split()


def test_a_users_own_flag_takes_the_place_of_ours():
    own = "--xla_gpu_enable_latency_hiding_scheduler=false --xla_dump_to=/Dumps"
    assert "--xla_gpu_enable_latency_hiding_scheduler=true" in flags("a100", "XLA_FLAGS")
    assert [flag for flag in flags("a100", "XLA_FLAGS", own) if "latency" in flag or "dump" in flag] == own.split()


def test_each_host_of_a_gpu_island_autotunes_for_itself():
    assert "--xla_gpu_shard_autotuning=false" in flags("h100", "XLA_FLAGS")


def test_only_a_deterministic_run_gives_up_atomic_sums():
    added = set(flags("h100", "XLA_FLAGS", is_deterministic=True)) - set(flags("h100", "XLA_FLAGS"))
    assert added == {"--xla_gpu_deterministic_ops=true"}


def test_flags_follow_the_tpus_generation_and_a_cpu_has_none():
    assert "--xla_tpu_scoped_vmem_limit_kib=98304" in flags("v6e", "LIBTPU_INIT_ARGS")
    fusing = [name for name in ("v5e", "v5p", "v6e") if "fusion=true" in " ".join(flags(name, "LIBTPU_INIT_ARGS"))]
    assert fusing == ["v5e", "v6e"]
    assert compiler_environment(CHIPS["cpu"], True, {}) == {}
