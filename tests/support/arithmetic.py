"""A strategy for scripted solutions that end in a number, with no box and no announcement."""

from functools import partial

from branchwise.engine import Math, Strategy

math_strategy = partial(Strategy, task=Math())
