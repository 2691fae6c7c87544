"""Speed and memory beside peers, with the systems taking turns in one run."""
