"""These hooks serve the image and video routes of OpenAI-compatible engines.

Samples keep their full size on a slow engine, because many models take only certain sizes.
"""

import struct
import zlib
from collections.abc import Mapping
from typing import Any

from workergate.engines import prompts, uploads
from workergate.engines.openai import in_reference_units, positive, with_model
from workergate.engines.uploads import AUDIO, IMAGE, MAX_FILES_PER_FIELD, VIDEO, Upload
from workergate.hooks import Form, Payload, PayloadError, Sample, Settings, as_payload

# These are the sizes of the reference requests. They are also assumed if a request gives none.
_SIDE = 1024
_WIDTH, _HEIGHT, _FRAMES, _FPS = 832, 480, 33, 24

_EDIT_UPLOADS = {
    "image": Upload("filename", IMAGE, MAX_FILES_PER_FIELD),
    "mask": Upload("mask_filename", IMAGE),
}
_EDIT_URLS = ("url", "url[]")
_VIDEO_REFERENCES = {f"{kind}_reference": f"{kind}_url" for kind in ("image", "video", "audio")}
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
        uploads.check_references(uploads.listed(payload.value(field)), field)
    fields = uploads.as_form(payload, _EDIT_UPLOADS).fields
    form = Form([(name, value) for name, value in fields if value or name not in _EDIT_URLS])
    if not any(map(form.get, ("image", *_EDIT_URLS))):
        raise PayloadError("image is missing; send it as base64, or give its url")
    return form


def parse_video(payload: Payload, _: Settings) -> Form:
    for field, key in _VIDEO_REFERENCES.items():
        references = uploads.listed(payload.value(field))
        if not all(reference.is_object for reference in references):
            raise PayloadError(f"{field} must be an object with {key}, or a list of them")
        urls = (reference.fields().value(key) for reference in references)
        uploads.check_references(urls, f"{field}.{key}")
    return uploads.as_form(payload, _VIDEO_UPLOADS, json_lists=_VIDEO_REFERENCES)


def _number(request: Payload, name: str, default: float) -> float:
    return positive(request.value(name).short(), default)


def _pixels(request: Payload, width: float, height: float) -> float:
    """Return the number of pixels in `size`, which is "WxH" or a word such as "auto"."""
    across, separator, down = str(request.value("size").short()).lower().partition("x")
    return positive(across, width) * positive(down, height) if separator else width * height


def image_workload(parsed: Mapping[str, Any] | Form, settings: Settings) -> float:
    request = as_payload(parsed)
    pixels = _number(request, "n", 1) * _pixels(request, _SIDE, _SIDE)
    return in_reference_units(pixels, _SIDE * _SIDE, settings)


def video_workload(parsed: Mapping[str, Any] | Form, settings: Settings) -> float:
    request = as_payload(parsed)
    width, height = _number(request, "width", _WIDTH), _number(request, "height", _HEIGHT)
    timed_frames = _number(request, "seconds", 0) * _number(request, "fps", _FPS)
    frames = _number(request, "num_frames", timed_frames or _FRAMES)
    videos = _number(request, "num_outputs_per_prompt", 1)
    pixels = _pixels(request, width, height) * frames * videos
    return in_reference_units(pixels, _WIDTH * _HEIGHT * _FRAMES, settings)


def image_sample(sample: Sample, settings: Settings) -> Mapping[str, Any]:
    return with_model(settings, prompt=prompts.scene(sample), size=f"{_SIDE}x{_SIDE}", n=1)


def edit_sample(sample: Sample, settings: Settings) -> Mapping[str, Any]:
    return {**image_sample(sample, settings), "image": uploads.encode_upload(_stripes(sample))}


def video_sample(sample: Sample, settings: Settings) -> Mapping[str, Any]:
    shape = {"width": _WIDTH, "height": _HEIGHT, "num_frames": _FRAMES}
    return with_model(settings, prompt=prompts.scene(sample), **shape)


def _stripes(sample: Sample) -> bytes:
    """Return a PNG with random stripes, because engines cache by content."""
    rows = b"".join(b"\0" + sample.rng.randbytes(3) * _SIDE for _ in range(_SIDE))
    header = struct.pack(">2I5B", _SIDE, _SIDE, 8, 2, 0, 0, 0)  # 8-bit RGB
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(rows, 1), b"IEND")
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )
