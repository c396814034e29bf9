"""The benchmark as an RQ job, and the files that keep its score."""
