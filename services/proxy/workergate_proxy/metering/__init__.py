"""What requests cost the engine, and how much it can do: WORKLOAD_MODE=measured.

`docs/workload.md` states the rules. Two units appear here. A *workload* is what Vast is told, and
is the same on every GPU. A *cost* is this engine's time, in units of the time that one answer token
took it in the benchmark.
"""
