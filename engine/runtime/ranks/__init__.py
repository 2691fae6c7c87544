"""A generator whose model is spread over ranks: stages of layers, each sharded over one or more processes."""
