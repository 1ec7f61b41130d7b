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

# The tests that install the package, compile for a TPU or train for minutes
test-slow *arguments:
    uv run --extra tpu pytest -m slow {{ arguments }}

# Measurements; with no names, all of them
bench *names:
    PYTHONPATH=tests uv run python -m benchmarks {{ names }}

# Compile every shipped TPU experiment with the real TPU compiler, and check the plan against it
tpu:
    PYTHONPATH=tests uv run --extra tpu python -m benchmarks.tpu

# Remake the Gemma 3 fixture with transformers
gemma3-fixture:
    uv run --no-project --with torch --with "transformers>=5" python tests/models/make_gemma3_fixture.py
