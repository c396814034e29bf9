"""The bencher: the engine's state, its metrics and its benchmark."""
