"""What each task predicts. Data is read by that, and never by the task's name."""

import enum


class Target(enum.Enum):
    """What an example's label is."""

    CLASS = enum.auto()
    NUMBERS = enum.auto()
    LABEL_SET = enum.auto()
    NEXT_TOKEN = enum.auto()


# By the value of `--task`.
TARGETS = {
    "classification": Target.CLASS,
    "regression": Target.NUMBERS,
    "multilabel": Target.LABEL_SET,
    "next_token": Target.NEXT_TOKEN,
}


class ForATask:
    """Anything that has a value of `--task` as its `task`."""

    @property
    def predicts(self) -> Target:
        return TARGETS[self.task]  # type: ignore[attr-defined]
