"""The tasks, by their value of `--task`."""

from tff_adaptive.tasks.classification import Classification
from tff_adaptive.tasks.multilabel import Multilabel
from tff_adaptive.tasks.next_token import NextToken
from tff_adaptive.tasks.regression import Regression
from tff_adaptive.tasks.task import Task

TASKS: dict[str, type[Task]] = {
    "classification": Classification,
    "regression": Regression,
    "multilabel": Multilabel,
    "next_token": NextToken,
}
