# A language model's verdict on the response so far: the generator's, or that of the model in verifier.uri.
kind: judge
