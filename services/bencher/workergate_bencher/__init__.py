"""The bencher tracks the engine's state, reads its metrics and benchmarks it."""
