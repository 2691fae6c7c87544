"""Evaluations on an engine in this process."""

from dataclasses import replace

from branchwise.engine.concurrency import no_progress
from branchwise.engine.evaluation import run
from branchwise.engine.evaluation.solver import Solver
from branchwise.engine.tasks.grading import WithGrader


def graded_by(strategy, grader):
    return replace(strategy, task=WithGrader(strategy.task, grader)) if grader else strategy


def evaluate(engine, problems, strategy, folder, concurrency=64, progress=no_progress, grader=None, reuse=()):
    solver = Solver.local(engine, graded_by(strategy, grader), concurrency)
    return run.evaluate(solver, problems, folder, progress, reuse)
