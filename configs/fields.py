"""Declares settings. A setting's type, default and checks stand in one line of a dataclass."""

from collections.abc import Callable, Collection, Iterator
from copy import deepcopy
from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple, get_args, get_origin

from cpns.configs.errors import UserError


class Rule(NamedTuple):
    """A check of one setting. It applies to each item of a list, and never to None."""

    wanted: str
    holds: Callable[[Any], bool]


POSITIVE = Rule("above 0", lambda value: value > 0)
NOT_NEGATIVE = Rule("0 or more", lambda value: value >= 0)
BELOW_ONE = Rule("at least 0 and below 1", lambda value: 0 <= value < 1)
_FINITE = Rule("finite", lambda value: not isinstance(value, float | int) or abs(value) < 3.4e38)  # in fp32
_FLAT = Rule("a list of plain values", lambda item: not isinstance(item, list | dict))  # OmegaConf nests them
_NAME = Rule("some text, and not empty", bool)


def at_most(limit: float) -> Rule:
    return Rule(f"at most {limit:,}", lambda value: value <= limit)


def one_of(*choices: Any) -> Rule:
    return Rule("one of " + ", ".join(str(choice).lower() for choice in choices), choices.__contains__)


def check_literals(instance: object, declared_by: type) -> None:
    """Raise a UserError if an attribute that `declared_by` annotates as a `Literal` has another value."""
    for name, annotation in declared_by.__annotations__.items():
        if get_origin(annotation) is Literal:
            rule, value = one_of(*get_args(annotation)), getattr(instance, name)
            if not rule.holds(value):
                raise UserError(f"{type(instance).__name__}.{name} is {value!r}, and must be {rule.wanted}.")


class Traits(NamedTuple):
    rules: tuple[Rule, ...] = ()
    # It does not decide what is learnt, so a run can go on with another value. None: as its section.
    mutable: bool | None = None
    path: bool = False  # a file's name or other text of the user's, which needs no quotes
    follows: str = ""  # the number of epochs that this one scales with, unless the user sets it


def setting(default: Any, *rules: Rule, **traits: Any) -> Any:
    """Declare a dataclass field with its default, its checks and further `Traits`."""
    return field(default_factory=lambda: deepcopy(default), metadata={"traits": Traits(rules, **traits)})


@dataclass
class Settings:
    def check(self) -> None:
        """Raise a UserError for what no rule on a single value can say. Those rules have been met."""

    def unused(self) -> dict[str, str]:
        """Return the settings that others leave without effect, and why. A user who gives one is told."""
        return {}

    def walk(self, prefix: str = "", mutable: bool = False) -> Iterator[tuple[str, Any, Traits]]:
        """Yield every setting by its dotted name, and after those of a section, the section itself."""
        for each in fields(self):
            value, traits = getattr(self, each.name), each.metadata.get("traits", Traits())
            if traits.mutable is None:
                traits = traits._replace(mutable=mutable)
            if isinstance(value, Settings):
                yield from value.walk(f"{prefix}{each.name}.", bool(traits.mutable))
            yield prefix + each.name, value, traits

    def validate(self, only: Collection[str] | None = None) -> None:
        """Raise a UserError for a bad value. A stored run must meet the rules `only` where it changes."""
        for key, value, traits in self.walk():
            if isinstance(value, Settings):
                value.check()
            if only is not None and not any(f"{key}.".startswith(f"{each}.") for each in only):
                continue
            items = [item for item in (value if isinstance(value, list) else [value]) if item is not None]
            rules = [_FLAT] if isinstance(value, list) else []
            if traits.path:
                rules.append(_NAME)
            for rule in (*rules, _FINITE, *traits.rules):
                if not all(map(rule.holds, items)):
                    raise UserError(f"{key} is {value!r}, and must be {rule.wanted}.")
        self.check()

    def validate_words(self) -> None:
        """Check the settings that are text, since code would take an unknown word for one of its choices."""
        self.validate([key for key, value, _ in self.walk() if isinstance(value, str)])


def flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return nested dicts as one, by dotted name."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat
