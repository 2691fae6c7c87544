"""Checks and times Branchwise on a GPU. It needs only what a PyTorch image has, and no network."""
