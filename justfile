# List the recipes
default:
    @just --list

# Lint, check types and check the layers
check:
    uv run ruff check .
    uv run ruff format --check .
    uv run mypy
    uv run lint-imports

# Fix what ruff can
format:
    uv run ruff check --fix-only .
    uv run ruff format .

# The usual tests
test *arguments:
    uv run pytest {{ arguments }}

# The tests of real runs, long compiles and installs. One at a time, since hosts busy-wait for each other
test-slow *arguments:
    uv run --extra hf --extra optuna --extra eval pytest -n0 -m slow {{ arguments }}

# Every command that the README and docs/ show, with smaller budgets
test-docs *arguments:
    uv run --extra optuna --extra eval pytest -n0 -m docs {{ arguments }}

# Against real Kubernetes, Slurm, SSH, S3 and Ray servers, in a network namespace. See docs/contributing.md
test-clusters *arguments: _wheels
    test -x .tools/bin/kube-apiserver || micromamba create -qyp "$PWD/.tools" -c conda-forge kubernetes-server kubernetes-client etcd
    test -x .tools/bin/weed || micromamba install -qyp "$PWD/.tools" -c conda-forge seaweedfs
    uv sync --quiet --inexact --extra gcs --extra s3 --extra ray
    DILOCO_TEST_CLUSTERS=1 PATH="$PWD/.tools/bin:$PATH:/usr/sbin" unshare --net sh -ec \
        'ip link set lo up; ip address add 10.6.0.1/32 dev lo; .venv/bin/pytest -n0 -m cluster "$@"' - {{ arguments }}

# Build the image for platform=gke, and push it
image name extras="tpu,gcs,eval":
    docker build --platform linux/amd64 --build-arg EXTRAS={{ quote(extras) }} --tag {{ quote(name) }} .
    docker push {{ quote(name) }}

# Write docs/reference.md from the schema
reference:
    PYTHONPATH=tests uv run python -m support.reference_page

# Measurements; with no names, all of them
bench *names:
    PYTHONPATH=tests uv run python -m benchmarks {{ names }}

# An hour of faults, joins and leaves, with shards and delay; fails if anything grows or is left behind
soak: (bench "soak")

# Install the `tpu` extra whole: uv is otherwise told to leave libtpu out
libtpu:
    uv pip install --quiet --no-config --requirement pyproject.toml --extra tpu

# Compile every shipped TPU experiment with the real TPU compiler, and check the plan against it
tpu: libtpu
    PYTHONPATH=tests uv run python -m benchmarks.tpu

# What the GPU compiler makes of a few steps. It needs no GPU
test-gpu-compiler *arguments:
    UV_PROJECT_ENVIRONMENT=.venv-cuda uv run --quiet --extra cuda13 pytest -n0 -m gpu_compiler {{ arguments }}

# Compile jobs for every GPU in the table, and check the plan against them. UV_PYTHON=3.13 takes the newest JAX
gpu-compile *words:
    UV_PROJECT_ENVIRONMENT=.venv-cuda uv sync --quiet --extra cuda13
    uv pip install --quiet --python .venv-cuda 'nvidia-cudnn-cu13==9.24.*'  # 9.29 cannot read XLA's absent GPUs
    PYTHONPATH=tests .venv-cuda/bin/python -m benchmarks.gpu_compile {{ words }}

# For tests/benchmarks/gpu_offline.sh: what a machine with the usual libraries for JAX and PyTorch still lacks
gpu-wheels python="3.12":
    rm -rf .wheels-gpu
    uv export --quiet --no-dev --no-emit-project --no-hashes --no-annotate | \
        grep -E '^(array-record|backports-zstd|cffi|cryptography|grain|hydra-core|loky|msgspec|omegaconf|platformdirs|plotly|portpicker|pycparser|pydantic|pydantic-core|annotated-types|typing-inspection|setproctitle|wandb)==' | \
        uv tool run --quiet --python {{ python }} pip wheel --quiet --no-deps --wheel-dir .wheels-gpu --requirement /dev/stdin antlr4-python3-runtime==4.9.3

# On a machine with an NVIDIA GPU: check the kernels, anchors, recovery and memory there, and time a step beside PyTorch's
gpu *parts:
    PYTHONPATH=tests uv run --extra "cuda$(nvidia-smi --query-gpu=driver_version --format=csv,noheader | awk 'NR == 1 { print ($1 >= 580 ? 13 : 12) }')" python -m benchmarks.gpu {{ parts }}

# Check imports, exports, templates and DPO against transformers, PEFT and TRL themselves
test-transformers: _transformers
    TRANSFORMERS_PYTHON="$PWD/.venv-transformers/bin/python" uv run pytest -n0 -m transformers

# The same on the real SmolLM2-135M and GPT-2, which it downloads
test-pretrained: _transformers _pretrained
    HF_HUB_CACHE="$PWD/.models" TRANSFORMERS_PYTHON="$PWD/.venv-transformers/bin/python" uv run pytest -n0 -m pretrained

# Remake the Gemma 3 fixture with transformers
gemma3-fixture: _transformers
    .venv-transformers/bin/python tests/models/make_gemma3_fixture.py

# Add runs in the present formats to those that every later version must open
stored-fixture:
    PYTHONPATH=tests unshare --uts --map-root-user .venv/bin/python tests/store/make_fixture.py

# The peers of `just bench`, each with the Python and the versions that it is known to work with
_maxtext:
    test -d .venv-maxtext || uv venv --quiet --python 3.12 .venv-maxtext
    uv pip install --quiet --compile-bytecode --python .venv-maxtext --requirement tests/benchmarks/maxtext.txt

_torchft:
    test -d .venv-torchft || uv venv --quiet --seed --python 3.11 .venv-torchft
    .venv-torchft/bin/pip install --quiet --requirement tests/benchmarks/torchft.txt

_datatrove:
    test -d .venv-datatrove || uv venv --quiet .venv-datatrove
    uv pip install --quiet --compile-bytecode --python .venv-datatrove 'datatrove==0.10.*' orjson 'tokenizers<1' regex

_lm_eval: _transformers
    .venv-transformers/bin/pip install --quiet --no-compile 'lm-eval==0.4.13' accelerate

# By pip, so that the machine's own settings can pick a CPU build of torch
_transformers:
    test -d .venv-transformers || uv venv --quiet --seed .venv-transformers
    .venv-transformers/bin/pip install --quiet --no-compile torch==2.13.0 "transformers>=5.27,<6" peft 'trl==1.21.*'
    test -d .venv-transformers/version-4 || .venv-transformers/bin/pip install --quiet --no-compile --no-deps --target .venv-transformers/version-4 \
        'transformers==4.46.*' 'tokenizers==0.20.*' 'huggingface-hub<1' requests urllib3 charset-normalizer certifi

# llama.cpp, and an earlier build of it, since only those come with the converter
_llama: _transformers
    test -d .tools/llama || micromamba create -qyp "$PWD/.tools/llama" -c conda-forge llama.cpp
    test -d .tools/converter || micromamba create -qyp "$PWD/.tools/converter" -c conda-forge --no-deps llama.cpp=5649
    .venv-transformers/bin/pip install --quiet --no-compile 'gguf==0.17.*' sentencepiece

# What the hosts of the SSH tests install from, since they have no network
_wheels:
    { uv export --quiet --no-dev --no-emit-project --no-hashes --extra s3; echo uv; } | \
        uv tool run --quiet --python .venv/bin/python pip wheel --quiet --no-deps --wheel-dir .wheels --find-links .wheels --requirement /dev/stdin

_pretrained:
    for model in HuggingFaceTB/SmolLM2-135M openai-community/gpt2 HuggingFaceTB/SmolLM2-135M-Instruct; do \
        uv run hf download "$model" --quiet --cache-dir .models --exclude 'onnx/*' \
            --include '*.json' --include '*.txt' --include model.safetensors || exit; \
    done
