"""Vast's own hosts. A boot error is sent with no package installed, so this imports none."""

VAST_CONTROL_PLANE = "https://run.vast.ai"
VAST_CONSOLE = "https://console.vast.ai"
