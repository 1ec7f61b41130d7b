"""Errors that reach the user as a message and an exit code, never as a traceback."""


class DilocoError(Exception):
    """The run cannot go on."""

    exit_code = 1


class InputError(DilocoError):
    """The config or an input file is wrong. Holds every problem that was found."""

    exit_code = 2

    def __init__(self, *problems: str) -> None:
        super().__init__("\n".join(problems))
        self.problems = problems
