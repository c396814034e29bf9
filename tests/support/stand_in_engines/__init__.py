"""Stand-ins that speak each engine's protocol, written from the engines' sources.

They refuse what the real engine would refuse, as far as we know it, and compute nothing. They need
only aiohttp, so that they can run in an image: `python -m tests.support.stand_in_engines vllm`.
"""

from tests.support.stand_in_engines.comfyui import ComfyWrapper, ComfyWrapperLog, LegacyComfy
from tests.support.stand_in_engines.openai import Llama, Ollama, Sglang, Trtllm, Vllm
from tests.support.stand_in_engines.tgi import Tgi

STAND_INS = {
    "vllm": Vllm,
    "sglang": Sglang,
    "llama": Llama,
    "trtllm": Trtllm,
    "ollama": Ollama,
    "tgi": Tgi,
    "comfyui-json": ComfyWrapperLog,
    "wan": ComfyWrapper,
    "ace": ComfyWrapper,
    "comfyui": LegacyComfy,
}
