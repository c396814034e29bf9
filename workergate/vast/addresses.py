"""These are Vast's own hosts.

This module imports nothing, because a boot error must be reported even if no package is installed.
"""

VAST_CONTROL_PLANE = "https://run.vast.ai"
VAST_CONSOLE = "https://console.vast.ai"
