#!/bin/sh
# `just gpu` in a bare checkout, with no network, no uv and no just: sh tests/benchmarks/gpu_offline.sh [PART...]
# python3 must have JAX for CUDA, PyTorch and pytest. What else it lacks comes from .wheels-gpu/, which `just gpu-wheels` fills.
set -eu
root=$(cd "$(dirname "$0")/../.." && pwd)
site=$(mktemp -d)
trap 'rm -rf "$site"' EXIT

if [ -d "$root/.wheels-gpu" ]; then
    python3 -m pip install --quiet --no-index --no-deps --target "$site" "$root"/.wheels-gpu/*.whl
fi
cp -R "$root/diloco_cli" "$site"
cp -R "$root/conf" "$root/models" "$site/diloco_cli"
printf '#!/bin/sh\nexec python3 -P -m diloco_cli "$@"\n' >"$site/diloco"
chmod +x "$site/diloco"
DILOCO_TEST_COMMAND="$site/diloco" PYTHONPATH="$site:$root/tests" python3 -P -m benchmarks.gpu "$@"
