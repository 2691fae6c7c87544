# A linear head on the generator's hidden states.
kind: head
