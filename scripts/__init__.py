"""What the Makefile runs, and what the tests use to get programs, images and a model."""
