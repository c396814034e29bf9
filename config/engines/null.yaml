description: No engine; a session holds the machine for work of your own
score: 100
max_sessions: 1
release_port: 18999
launch:
  image: python:3.12-slim-bookworm
