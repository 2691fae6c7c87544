# A separate model that scores each step.
kind: prm
