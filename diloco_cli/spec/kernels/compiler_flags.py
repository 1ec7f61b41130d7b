"""The compilers' flags for each chip. They follow MaxText's recipes, and a user's own flags take their place."""

from collections.abc import Mapping

from diloco_cli.spec.hardware import Chip

Flags = dict[str, bool | int | str]

_MIB = 2**20
_OF_GPUS: Flags = {
    # Run collectives beside the arithmetic, and move each layer's into the turn of the layer before it.
    "xla_gpu_enable_latency_hiding_scheduler": True,
    "xla_gpu_enable_pipelined_all_gather": True,
    "xla_gpu_enable_pipelined_reduce_scatter": True,
    "xla_gpu_enable_pipelined_all_reduce": True,
    "xla_gpu_enable_while_loop_double_buffering": True,
    "xla_gpu_all_gather_combine_threshold_bytes": 128 * _MIB,
    "xla_gpu_all_reduce_combine_threshold_bytes": 128 * _MIB,
    "xla_gpu_reduce_scatter_combine_threshold_bytes": 64 * _MIB,
    "xla_gpu_enable_all_gather_combine_by_dim": False,
    "xla_gpu_enable_reduce_scatter_combine_by_dim": False,
    # cuBLAS is as fast for a model's large products, and needs no kernels to be compiled and timed.
    "xla_gpu_enable_triton_gemm": False,
    # Merging the products of one input would copy a whole weight to put an adapter's few columns beside it.
    "xla_gpu_dot_merger_threshold_mb": 0,
    # `train.remat` decides what is recomputed. This pass counts a loop's buffers twice, and recomputes needlessly.
    "xla_disable_hlo_passes": "rematerialization",
    # Only an island's first host writes JAX's cache. After a restart it would find its programs there, and the other
    # hosts would wait a day for its share of their autotuning.
    "xla_gpu_shard_autotuning": False,
}
_OF_TPUS: Flags = {
    "xla_enable_async_all_gather": True,
    "xla_tpu_overlap_compute_collective_tc": True,
    # These overlap the reductions between slices.
    "xla_tpu_enable_data_parallel_all_reduce_opt": True,
    "xla_tpu_data_parallel_opt_different_sized_ops": True,
}
# Recent compilers refuse this on v5p, and tpu7x runs its collectives on SparseCores by default.
_FUSING_COLLECTIVES = "v5e", "v6e"
_COLLECTIVE_FUSION: Flags = {
    "xla_tpu_enable_async_collective_fusion": True,
    "xla_tpu_enable_async_collective_fusion_fuse_all_gather": True,
    "xla_tpu_enable_async_collective_fusion_multiple_steps": True,
}


def compiler_environment(chip: Chip, is_deterministic: bool, environment: Mapping[str, str]) -> dict[str, str]:
    """Returns the variable that holds this chip's flags, with those that it already has in `environment`."""
    if chip.platform == "gpu":
        flags = dict(_OF_GPUS)
        if is_deterministic:  # no atomic sums, and no kernels that are chosen by timing them
            flags["xla_gpu_deterministic_ops"] = True
        return with_default_flags("XLA_FLAGS", flags, environment)
    if chip.platform == "tpu":
        flags = dict(_OF_TPUS)
        if chip.name in _FUSING_COLLECTIVES:
            flags |= _COLLECTIVE_FUSION
        if chip.vector_memory_mib:
            flags["xla_tpu_scoped_vmem_limit_kib"] = 1024 * chip.vector_memory_mib
        return with_default_flags("LIBTPU_INIT_ARGS", flags, environment)
    return {}


def with_default_flags(variable: str, flags: Flags, environment: Mapping[str, str]) -> dict[str, str]:
    """Returns one variable of the environment, with those of the flags added that it does not already set."""
    present = environment.get(variable, "")
    present_names = {word.lstrip("-").partition("=")[0] for word in present.split()}
    added = [f"--{name}={str(value).lower()}" for name, value in flags.items() if name not in present_names]
    return {variable: " ".join([*added, present]).strip()}
