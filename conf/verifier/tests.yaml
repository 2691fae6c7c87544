# The share of a problem's public tests that a finished program passes. It needs task=code.
kind: tests
