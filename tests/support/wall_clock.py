"""A wall clock that a test can step. The machine's own is never touched."""

from pathlib import Path


class WallClock:
    """The clock of the processes that are started with its `environment`."""

    def __init__(self, file, skew):
        self._file = file
        self.environment = {"PYTHONPATH": str(Path(__file__).parent / "skewed"), "DILOCO_TEST_SKEW": str(file)}
        self.step_to(skew)

    def step_to(self, skew):
        self._file.with_suffix(".new").write_text(str(skew))
        self._file.with_suffix(".new").replace(self._file)
