"""What a key's field says: the kind of its value, the facts that the rest of the code asks about, and its age.

    period: Annotated[Count, Fact.FIXED, Fact.NEEDS_SYNCER]
    dropout: Annotated[Fraction, Fact.SHARED, Added(in_format=3, old_value=0)]

A fact on a section holds for every key inside it, unless the key says `Not(fact)`.
"""

import enum
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    WrapSerializer,
    WrapValidator,
    model_validator,
)

AUTO = "auto"
T = TypeVar("T")


class Fact(enum.Enum):
    """Something that is true of a key, and tells the rest of the code how to treat it."""

    FIXED = "checkpoints depend on it, so a resume cannot change it"
    SHARED = "the syncer refuses an island that has another value"
    PER_ISLAND = "`diloco join` may give an island a value of its own"
    NEEDS_SYNCER = "it has no effect under method=data_parallel"
    NOT_COMPILED = "an island's cached programs serve any value of it"
    NOT_TAPED = "`diloco replay` may change it"
    NOT_SIMULATED = "`diloco replay` may change it on a simulated tape"
    DEPLOYMENT = "it says where the run is or runs, so spec.yaml may differ from the tape in it"
    SAME_POINT = "two points of a sweep that differ only in it are the same point"
    NOT_REPORTED = "it differs between any two runs or machines, so a report does not compare it"
    PATH = "a path or URL, which is made absolute at launch"
    PATH_PATTERN = "the same, and it may be a glob"
    PATH_OR_HUB_NAME = "a path if that exists, and otherwise a name on the Hugging Face hub"
    PATH_OR_TASK_NAME = "a path if it is written as one, and otherwise the name of a task of lm-eval"


@dataclass(frozen=True)
class Not:
    """Exempts a key from a fact of its section."""

    fact: Fact


@dataclass(frozen=True)
class Added:
    """Marks a key that came with a later format of the spec.

    A spec that was stored before `in_format` lacks the key. It is read with `old_value`, which behaves as it did.
    """

    in_format: int
    old_value: object


def _not_a_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


def as_list(value: object) -> Sequence[object]:
    """Lets a single value stand for a list of one."""
    return value if isinstance(value, list | tuple) else [value]


def matching(pattern: str, rule: str) -> AfterValidator:
    """Returns a validator that fails with the message `rule` unless the whole text matches the pattern."""

    def check(text: str) -> str:
        if not re.fullmatch(pattern, text, re.ASCII):
            raise ValueError(rule)
        return text

    return AfterValidator(check)


def either(rule: str) -> WrapValidator:
    """Returns a validator for a key that takes several kinds of value. It fails with `rule`, not once per kind."""

    def check(value: object, validate: Callable[[object], object]) -> object:
        try:
            return validate(value)
        except ValidationError:
            raise ValueError(rule) from None

    return WrapValidator(check)


def is_auto(value: object) -> bool:
    return isinstance(value, str) and value == AUTO


def _unless_auto(value: object, handle: Callable[[object], object]) -> object:
    return value if is_auto(value) else handle(value)


# A number that may be `auto` until the budget is known and `plan.recipe` decides it. A stored spec has the number.
Decided = Annotated[T, WrapValidator(_unless_auto), WrapSerializer(_unless_auto)]
Integer = Annotated[int, BeforeValidator(_not_a_boolean)]
Number = Annotated[float, BeforeValidator(_not_a_boolean)]
Count = Annotated[Integer, Field(ge=1)]
Natural = Annotated[Integer, Field(ge=0)]
Positive = Annotated[Number, Field(gt=0)]
NonNegative = Annotated[Number, Field(ge=0)]
Fraction = Annotated[Number, Field(ge=0, lt=1)]
Share = Annotated[Number, Field(ge=0, le=1)]
Text = Annotated[str, Field(min_length=1)]
Variable = Annotated[str, matching(r"[A-Za-z_]\w*", "is no name of an environment variable")]


class Section(BaseModel):
    """The base of every part of the spec: frozen, and strict about unknown keys."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True, serialize_by_alias=True
    )

    @model_validator(mode="before")
    @classmethod
    def _complete(cls, values: Any) -> Any:
        return cls.with_added_keys(values)

    @classmethod
    def with_added_keys(cls, values: Any) -> Any:
        """Fills in the old value of each `Added` key that is missing.

        A user's own option file that was written before a key existed therefore keeps working as it did.
        """
        if not isinstance(values, dict):
            return values
        old_values = {}
        for name, field in cls.model_fields.items():
            for annotation in field.metadata:
                if isinstance(annotation, Added) and field.is_required():
                    old_values[name] = annotation.old_value
        return old_values | values

    def keys_with(self, fact: Fact, inherited: bool = False) -> Iterator[str]:
        """Yields the dotted names of the keys and inner sections that have the fact.

        `inherited` says that this section as a whole has it.
        """
        if inherited and self.model_extra:
            yield from self.model_extra
        for name, field in type(self).model_fields.items():
            has_fact = fact in field.metadata or (inherited and Not(fact) not in field.metadata)
            if has_fact:
                yield field.alias or name
            value = getattr(self, name)
            if isinstance(value, Section):
                yield from (f"{name}.{key}" for key in value.keys_with(fact, inherited=has_fact))


S = TypeVar("S", bound=Section)
