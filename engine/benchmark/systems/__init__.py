"""Branchwise and its peers, behind one interface."""
