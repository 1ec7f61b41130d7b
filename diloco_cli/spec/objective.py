"""The `objective` group: what a step minimizes."""

from typing import ClassVar, Literal

from diloco_cli.spec.algorithm import PlugIn
from diloco_cli.spec.keys import Positive, Section, Text


class NextToken(Section):
    name: Literal["next_token"]
    reference: ClassVar[bool] = False


class Dpo(Section):
    name: Literal["dpo"]
    beta: Positive
    reference: ClassVar[bool] = True


class ObjectivePlugIn(PlugIn):
    label = "name"
    name: Text
    reference: bool = False  # whether it also gets the log-probabilities of the model that the run starts from


Objective = NextToken | Dpo | ObjectivePlugIn
