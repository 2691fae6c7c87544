# The head that ships for the generator.
kind: head
uri: builtin
