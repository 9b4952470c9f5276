"""What every command shares: flags made from settings, help, and errors without a traceback."""

import contextlib
import difflib
import os
import signal
import sys
import textwrap
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from absl import flags

from tff_adaptive import files
from tff_adaptive.config import flag_files
from tff_adaptive.errors import UserError
from tff_adaptive.runtime.signals import interruptible
from tff_adaptive.settings import Declaration, Settings, declarations

_S = TypeVar("_S", bound=Settings)
_DEFINERS: dict[type, Callable[..., Any]] = {
    bool: flags.DEFINE_bool,
    int: flags.DEFINE_integer,
    float: flags.DEFINE_float,
    str: flags.DEFINE_string,
    tuple: flags.DEFINE_list,
}


def parse(
    argv: Sequence[str], usage: str, groups: Sequence[type[Settings]], *, positional: bool = False
) -> tuple[dict[str, Any], list[str]]:
    """Returns the flags that were given, by name, and the other words. Exits after `--help`.

    `argv` leaves out the program's name. Other words are refused unless `positional`.
    """
    if {"--help", "-h", "-help", "--helpfull", "--helpshort"} & set(argv):
        print(_help(usage, groups))
        raise SystemExit(0)
    values = flags.FlagValues()
    for group in groups:
        for declared in declarations(group):
            _DEFINERS[declared.kind](declared.name, None, declared.help, flag_values=values)
    try:
        words = values(["", *_with_flag_files_migrated(argv)])[1:]
    except flags.UnrecognizedFlagError as error:
        close = difflib.get_close_matches(error.flagname, list(values), n=1)
        advice = f"Did you mean --{close[0]}?" if close else "See --help."
        raise UserError(f"There is no flag --{error.flagname}. {advice}") from None
    except (flags.Error, UnicodeDecodeError) as error:
        raise UserError(f"{error}. See --help.") from None
    if words and not positional:
        raise UserError(f"Unexpected argument {words[0]!r}. Write flags as --name=value.")
    return {name: values[name].value for name in values if values[name].present}, words


def _with_flag_files_migrated(argv: Sequence[str]) -> list[str]:
    """Puts today's flags in the place of each flag file that an earlier release wrote."""
    words, rest = [], list(argv)
    while rest:
        word = rest.pop(0)
        if word in ("--flagfile", "-flagfile") and rest:
            word = f"--flagfile={rest.pop(0)}"
        file = Path(os.path.expanduser(word.partition("=")[2]))
        is_file = word.startswith(("--flagfile=", "-flagfile=")) and file.is_file()
        words += (is_file and flag_files.migrated_words(file)) or [word]
    return words


def split_flag_files(argv: Sequence[str]) -> tuple[list[str], list[str]]:
    """Returns the words that name flag files, and the other words."""
    named = [i for i, word in enumerate(argv) if word.lstrip("-").startswith("flagfile")]
    named += [i + 1 for i in named if "=" not in argv[i]]
    return [argv[i] for i in sorted(named)], [w for i, w in enumerate(argv) if i not in named]


def build(group: type[_S], given: Mapping[str, Any]) -> _S:
    """Makes one group of settings from those of `given` that belong to it."""
    return group(**{d.name: given[d.name] for d in declarations(group) if d.name in given})


def run(action: Callable[[list[str]], None]) -> NoReturn:
    """Runs `action` on the command line's arguments and exits with a fitting status."""
    try:
        with interruptible():
            files.clear_scratch()
            action(sys.argv[1:])
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader left, as `| head` does. Python would otherwise complain again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
    except (UserError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UserError) else 1)
    except KeyboardInterrupt as interrupt:
        with contextlib.suppress(OSError):  # After a hang-up, the terminal is gone.
            print(f"Interrupted. {interrupt}".strip(), file=sys.stderr)
        sys.exit(128 + signal.SIGINT)
    sys.exit(0)


def _help(usage: str, groups: Sequence[type[Settings]]) -> str:
    lines = [usage.strip()]
    for group in groups:
        lines += ["", (group.__doc__ or "").strip().splitlines()[0]]
        for declared in declarations(group):
            lines.append(f"  {_signature(declared)}")
            lines.append(textwrap.indent(textwrap.fill(declared.help, 90), " " * 6))
    return "\n".join([*lines, "", "--flagfile=FILE reads flags from a file, one to a line."])


def _signature(declared: Declaration) -> str:
    if declared.kind is bool:
        return f"--[no]{declared.name}  (default: {'on' if declared.default else 'off'})"
    kinds = {int: "N", float: "X", str: "TEXT", tuple: "A,B"}
    value = "|".join(declared.choices) if declared.choices else kinds[declared.kind]
    default = "" if declared.default in (None, ()) else f"  (default: {declared.default})"
    return f"--{declared.name}={value}{default}"
