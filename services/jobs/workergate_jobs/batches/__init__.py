"""OpenAI's Batch API. A batch's lines become jobs, a few at a time, and their results its files."""
