"""Tells the user what is wrong with their files: every error at once, and warnings."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

from tff_adaptive.errors import UserError

_MOST_LISTED = 30


class DamagedFile(UserError):
    """A file that was cut short or corrupted, and might be mended by fetching it again."""

    def __init__(self, path: object, reason: object) -> None:
        super().__init__(f"{path} is damaged or cut short ({reason}). Copy or save it again.")

    def __reduce__(self) -> Any:
        return UserError, self.args


class Problems:
    """Collects errors within a `with` block, and raises them as one at its end."""

    def __init__(self) -> None:
        self.found: list[UserError] = []

    def add(self, message: str) -> None:
        self.found.append(UserError(message))

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        """Keeps a `UserError` from this block, and goes on after the block."""
        try:
            yield
        except UserError as error:
            self.found.append(error)

    def __enter__(self) -> "Problems":
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if error is not None or not self.found:
            return
        if len(self.found) == 1:
            raise self.found[0]
        lines = list(dict.fromkeys(line for e in self.found for line in str(e).splitlines()))
        more = len(lines) - _MOST_LISTED
        raise UserError("\n".join(lines[:_MOST_LISTED] + [f"And {more:,} more."] * (more > 0)))


@contextlib.contextmanager
def unwarned() -> Iterator[None]:
    """Within the block, `warn` says nothing."""
    logger = logging.getLogger(__package__)
    before, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = before


def warn(message: str) -> None:
    """Logs a warning. Unlike a population's notes it is not published, so it may hold counts."""
    logging.getLogger(__package__).warning("Warning: %s", message)
