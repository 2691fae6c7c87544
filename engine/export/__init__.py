"""Turns the graded solutions of a run or of a gateway's record into training data for the TRL library."""
