"""Finds the most accurate way to answer within a limit. Solutions are sampled once, and every search is a replay."""
