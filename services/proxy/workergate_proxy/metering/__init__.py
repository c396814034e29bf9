"""Metering finds what requests cost the engine, and how much the engine can do.

A worker's load divided by its score must be the share of the engine's time that its traffic takes.
These rules keep it so:

1. A request has the same workload on every GPU: 1 for an answer token, 0.2 for a prompt token, and
   0 for a cached one.
2. The score is the workload that this GPU serves in a second of its current traffic. So a GPU with
   slow prefill has a lower score when prompts are long.
3. Token counts come from the engine. Work that the engine has not counted is charged only as far
   as the engine had time for it.
4. The engine's speed is corrected only while the engine is full, unless its score is a first one.
5. Estimates come from the latest requests of the same kind. They survive a restart, and a new
   benchmark resets them.

There are two units. A *workload* is what the control plane is told. A *cost* is this engine's time,
counted in the time that one answer token took it in the benchmark. *Prefill* is the engine's work
on a prompt, and *decode* its work on the answer.
"""
