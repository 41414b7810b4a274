"""How a command declares its parameters, and how a plain call of it is read.

Typer takes longer to start than most commands take to run. So it gets only the calls that are not
plain: help, completion, mistakes and rare spellings.
"""

from collections.abc import Callable
from typing import Any, get_args

Command = Callable[..., int | None]  # returns its exit status


class Option:
    """Goes in a parameter's `Annotated`, and takes the arguments of `typer.Option`."""

    def __init__(self, *flags: str, **details: Any) -> None:
        self.flags = flags
        self.details = details


class Argument(Option):
    """The same for `typer.Argument`."""


def declared(command: Command) -> dict[str, tuple[Any, Option]]:
    """The type and the declaration of each parameter."""
    hints = command.__annotations__.items()
    return {name: get_args(hint) for name, hint in hints if name != "return"}


def read_plain(command: Command, words: list[str], interspersed: bool) -> dict[str, Any] | None:
    """The command's arguments by name. None unless typer would surely read them the same way."""
    parameters, given = declared(command), dict[str, list[str]]()
    names = {
        flag: name
        for name, (_, option) in parameters.items()
        if not isinstance(option, Argument)
        for flag in option.flags or [f"--{name.replace('_', '-')}"]
    }
    positional, rest = list[str](), iter(words)
    for word in rest:
        flag, value = _flag_and_value(word)
        if word == "--":
            positional += rest
        elif not word.startswith("-"):
            positional += [word] if interspersed else [word, *rest]
        elif flag not in names:
            return None
        else:
            takes_value = parameters[names[flag]][0] is not bool
            if takes_value and value is None:
                value = next(rest, None)
            if takes_value == (value is None):
                return None
            given.setdefault(names[flag], []).append(value or "")
    for name, (kind, option) in parameters.items():
        if isinstance(option, Argument) and positional:
            count = len(positional) if _is_list(kind) else 1
            given[name], positional = positional[:count], positional[count:]
    required = list(parameters)[: len(parameters) - len(command.__defaults__ or ())]
    if positional or not given.keys() >= set(required):
        return None
    try:
        return {name: _converted(values, *parameters[name]) for name, values in given.items()}
    except ValueError:
        return None


def _flag_and_value(word: str) -> tuple[str, str | None]:
    if not word.startswith("--"):
        return word[:2], word[2:] or None
    flag, equals, value = word.partition("=")
    return flag, value if equals else None


def _is_list(kind: Any) -> bool:
    return kind in (list[str], list[str] | None)


def _converted(values: list[str], kind: Any, option: Option) -> object:
    if kind is bool:
        return True
    if kind == int | None:
        is_number = values[-1].isascii() and values[-1].isdecimal()
        if not is_number or int(values[-1]) < option.details.get("min", 0):
            raise ValueError
        return int(values[-1])
    return values if _is_list(kind) else values[-1]
