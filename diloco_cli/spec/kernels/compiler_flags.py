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
        # Deterministic means no atomic sums, and no kernels that are chosen by timing them.
        flags = _OF_GPUS | ({"xla_gpu_deterministic_ops": True} if is_deterministic else {})
        return under_own("XLA_FLAGS", flags, environment)
    if chip.platform == "tpu":
        flags = _OF_TPUS | (_COLLECTIVE_FUSION if chip.name in _FUSING_COLLECTIVES else {})
        if chip.vector_memory_mib:
            flags["xla_tpu_scoped_vmem_limit_kib"] = 1024 * chip.vector_memory_mib
        return under_own("LIBTPU_INIT_ARGS", flags, environment)
    return {}


def under_own(variable: str, flags: Flags, environment: Mapping[str, str]) -> dict[str, str]:
    """Returns the variable with the flags added that it does not set itself."""
    own = environment.get(variable, "")
    named = {word.lstrip("-").partition("=")[0] for word in own.split()}
    added = [f"--{name}={str(value).lower()}" for name, value in flags.items() if name not in named]
    return {variable: " ".join([*added, own]).strip()}
