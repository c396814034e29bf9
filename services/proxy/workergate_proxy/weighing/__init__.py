"""What requests really cost the engine, and how much it can do: WORKLOAD_MODE=measured."""
