"""The image and video routes of OpenAI-compatible engines.

Samples keep their full size on a slow engine, because many models take only certain sizes.
"""

import struct
import zlib
from collections.abc import Mapping
from typing import Any

from workergate.engines import prompts, uploads
from workergate.engines.openai import as_list, in_reference_units, positive, with_model
from workergate.engines.uploads import AUDIO, IMAGE, MAX_FILES_PER_FIELD, VIDEO, Upload
from workergate.hooks import Form, Payload, PayloadError, Sample, Settings, encode_json

# The reference requests, whose sizes also stand in for any that a request leaves to the engine.
_SIDE = 1024
_WIDTH, _HEIGHT, _FRAMES, _FPS = 832, 480, 33, 24

_EDIT_UPLOADS = {
    "image": Upload("filename", IMAGE, MAX_FILES_PER_FIELD),
    "mask": Upload("mask_filename", IMAGE),
}
_EDIT_URLS = ("url", "url[]")
_VIDEO_UPLOADS = {
    field: Upload(f"{field}_filename", types, most_files)
    for field, types, most_files in (
        ("input_reference", IMAGE | VIDEO, 1),
        ("input_references", IMAGE | AUDIO | VIDEO, MAX_FILES_PER_FIELD),
        ("control_reference", IMAGE | VIDEO, 1),
        ("source_video", VIDEO, 1),
        ("source_audio", AUDIO, 1),
        ("video_noise_mask", {"json": "application/json"}, 1),
        ("audio_noise_mask", {"json": "application/json"}, 1),
    )
}


def parse_edit(payload: Payload, _: Settings) -> Form:
    for field in _EDIT_URLS:
        uploads.check_references(as_list(payload.get(field)), field)
    fields = uploads.as_form(payload, _EDIT_UPLOADS).fields
    form = Form([(name, value) for name, value in fields if value or name not in _EDIT_URLS])
    if not any(map(form.get, ("image", *_EDIT_URLS))):
        raise PayloadError("image is missing; send it as base64, or give its url")
    return form


def parse_video(payload: Payload, _: Settings) -> Form:
    for medium in ("image", "video", "audio"):
        field, key = f"{medium}_reference", f"{medium}_url"
        references = as_list(given := payload.get(field))
        if not all(isinstance(reference, dict) for reference in references):
            raise PayloadError(f"{field} must be an object with {key}, or a list of them")
        uploads.check_references((item.get(key) for item in references), f"{field}.{key}")
        if references:  # the engine reads a list from one field, as JSON
            payload = payload.with_fields(**{field: encode_json(given).decode()})
    return uploads.as_form(payload, _VIDEO_UPLOADS)


def _pixels(request: Payload | Form, width: float, height: float) -> float:
    """`size` is "WxH", or a word such as "auto"."""
    across, separator, down = str(request.get("size")).lower().partition("x")
    return positive(across, width) * positive(down, height) if separator else width * height


def image_workload(request: Payload | Form, settings: Settings) -> float:
    pixels = positive(request.get("n"), 1) * _pixels(request, _SIDE, _SIDE)
    return in_reference_units(pixels, _SIDE * _SIDE, settings)


def video_workload(form: Form, settings: Settings) -> float:
    width, height = positive(form.get("width"), _WIDTH), positive(form.get("height"), _HEIGHT)
    timed_frames = positive(form.get("seconds"), 0) * positive(form.get("fps"), _FPS)
    frames = positive(form.get("num_frames"), timed_frames or _FRAMES)
    videos = positive(form.get("num_outputs_per_prompt"), 1)
    pixels = _pixels(form, width, height) * frames * videos
    return in_reference_units(pixels, _WIDTH * _HEIGHT * _FRAMES, settings)


def image_sample(sample: Sample, settings: Settings) -> Mapping[str, Any]:
    return with_model(settings, prompt=prompts.scene(sample), size=f"{_SIDE}x{_SIDE}", n=1)


def edit_sample(sample: Sample, settings: Settings) -> Mapping[str, Any]:
    return {**image_sample(sample, settings), "image": uploads.encode_upload(_stripes(sample))}


def video_sample(sample: Sample, settings: Settings) -> Mapping[str, Any]:
    shape = {"width": _WIDTH, "height": _HEIGHT, "num_frames": _FRAMES}
    return with_model(settings, prompt=prompts.scene(sample), **shape)


def _stripes(sample: Sample) -> bytes:
    """A PNG in new colours each time, because engines cache by content."""
    rows = b"".join(b"\0" + sample.rng.randbytes(3) * _SIDE for _ in range(_SIDE))
    header = struct.pack(">2I5B", _SIDE, _SIDE, 8, 2, 0, 0, 0)  # 8-bit RGB
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(rows, 1), b"IEND")
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )
