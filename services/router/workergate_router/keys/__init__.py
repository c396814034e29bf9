"""The API keys of the operator and the teams."""
