"""The public names of the tasks. They are apart from the rest of the API, so that grading imports no torch."""

from branchwise.engine.tasks.auto import Auto
from branchwise.engine.tasks.calls import Calls
from branchwise.engine.tasks.choice import Choice
from branchwise.engine.tasks.code import Code
from branchwise.engine.tasks.label import Label
from branchwise.engine.tasks.math import Math
from branchwise.engine.tasks.task import Cue, Task
from branchwise.engine.tasks.text import Text

__all__ = ["Auto", "Calls", "Choice", "Code", "Cue", "Label", "Math", "Task", "Text"]
