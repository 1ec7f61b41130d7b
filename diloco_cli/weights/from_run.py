"""The global model in a run's newest checkpoint."""

from collections.abc import Iterator

from diloco_cli.data.tokenizer import Tokenizer
from diloco_cli.store.checkpoints import Checkpoints, Rows
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.location import absolute


class RunModel:
    def __init__(self, run: RunDirectory) -> None:
        self.run = run
        self.spec = self.run.read_spec()
        self.name, self.model = str(run.path), self.spec.model
        self.context = max(self.spec.train.seq_len, self.spec.init.context)

    def tokenizer(self) -> Tokenizer:
        return Tokenizer.stored(absolute(str(self.run.tokenizer)))

    def stop_tokens(self) -> list[int]:
        return list(dict.fromkeys([*self.spec.init.stop_tokens, self.spec.data.start_token]))

    def rows(self, shapes: object) -> Iterator[Rows]:
        return Checkpoints(self.run.checkpoints).model_rows()
