"""The audio routes of OpenAI-compatible engines: speech, sound and transcription."""

import io
import wave
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from workergate.engines import prompts, uploads
from workergate.engines.openai import (
    BATCH_SIZE,
    as_list,
    in_reference_units,
    scaled_size,
    with_model,
)
from workergate.hooks import File, Form, Payload, PayloadError, Sample, Settings
from workergate.runtime.paths import CONFIG_DIR

_SPEECH_CHARS = 500  # a reference request; cloning a voice costs as much again
_RECORDING_S = 30  # a reference request: one window of Whisper
_BYTES_PER_S = {"audio/wav": 32_000, "audio/flac": 12_000, "audio/ogg": 8_000, "audio/webm": 8_000}
_OTHER_BYTES_PER_S = 16_000
# Words, because noise would leave a transcriber's decoder idle and overstate its speed.
_SPOKEN_CLIP = CONFIG_DIR / "engines/speech.wav"


def _voices(payload: Mapping[str, Any]) -> list[Any]:
    listed = as_list(payload.get("references"))
    paths = [item.get("audio_path") if isinstance(item, dict) else item for item in listed]
    return [*as_list(payload.get("ref_audio")), payload.get("ref_audio_2"), *paths]


def _chars(text: Any) -> int:
    return len(text) if isinstance(text, str) else 0


def _without_empty_voices(payload: Payload) -> Payload:
    """An engine would take an empty one for a path."""
    empty = [name for name in ("ref_audio", "ref_audio_2") if payload.get(name) == ""]
    return payload.with_fields(**dict.fromkeys(empty)) if empty else payload


def parse_speech(payload: Payload, _: Settings) -> Payload:
    uploads.check_request_size(payload)
    uploads.check_references(_voices(payload), "ref_audio")
    return _without_empty_voices(payload)


def speech_workload(payload: Payload, settings: Settings) -> float:
    voices = sum(map(bool, _voices(payload)))
    chars = _chars(payload.get("input")) + voices * _SPEECH_CHARS
    return in_reference_units(chars, _SPEECH_CHARS, settings)


def parse_speech_batch(payload: Payload, settings: Settings) -> Payload:
    payload = parse_speech(payload, settings)
    items = payload.get("items")
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise PayloadError('items must be a list of objects such as {"input": "Hello"}')
    if len(items) > uploads.MAX_VALUES:
        raise PayloadError(f"items holds {len(items)}; send at most {uploads.MAX_VALUES}")
    for item in items:
        uploads.check_references(_voices(item), "ref_audio")
    if all(item.get("ref_audio") != "" for item in items):
        return payload
    items = [item | {"ref_audio": item.get("ref_audio") or None} for item in items]
    return payload.with_fields(items=items)


def speech_batch_workload(payload: Payload, settings: Settings) -> float:
    shared_voice = payload.get("ref_audio")
    chars = sum(
        _chars(item.get("input")) + _SPEECH_CHARS * bool(item.get("ref_audio") or shared_voice)
        for item in payload["items"]
    )
    return in_reference_units(chars, _SPEECH_CHARS, settings)


def parse_recording(payload: Payload, _: Settings) -> Form:
    form = uploads.as_form(payload, {"file": uploads.Upload("filename", uploads.AUDIO)})
    if form.get("file") is None:
        raise PayloadError("file is missing; send the recording as base64")
    return form


def recording_workload(form: Form, settings: Settings) -> float:
    file = form.get("file")
    assert isinstance(file, File)
    return in_reference_units(_duration_s(file), _RECORDING_S, settings)


def _duration_s(file: File) -> float:
    damaged = (wave.Error, EOFError, RuntimeError, ZeroDivisionError)
    with suppress(*damaged), wave.open(io.BytesIO(file.content)) as audio:
        # A recorder that streams cannot know the length, and writes 0 or the largest there is.
        frames_held = len(file.content) // (audio.getsampwidth() * audio.getnchannels())
        return float(min(audio.getnframes() or frames_held, frames_held) / audio.getframerate())
    return len(file.content) / _BYTES_PER_S.get(file.content_type, _OTHER_BYTES_PER_S)


def _spoken(settings: Settings, **payload: Any) -> Mapping[str, Any]:
    voice = settings.benchmark_speech_voice  # engines share no voice name, so there is no default
    return with_model(settings, **payload, **({"voice": voice} if voice else {}))


def speech_sample(sample: Sample, settings: Settings) -> Mapping[str, Any]:
    return _spoken(settings, input=prompts.text(sample, scaled_size(sample, _SPEECH_CHARS)))


def speech_batch_sample(sample: Sample, settings: Settings) -> Mapping[str, Any]:
    chars = scaled_size(sample, _SPEECH_CHARS // BATCH_SIZE)
    items = [{"input": prompts.text(sample, chars)} for _ in range(BATCH_SIZE)]
    return _spoken(settings, items=items)


def sound_sample(sample: Sample, settings: Settings) -> Mapping[str, Any]:
    return with_model(settings, input=f"The sound of {sample.words(8)}", audio_length=10)


def recording_sample(sample: Sample, settings: Settings) -> Mapping[str, Any]:
    """The clip, repeated from a new starting point, because engines cache by content."""
    with wave.open(str(_SPOKEN_CLIP)) as clip:
        shape, frames = clip.getparams(), clip.readframes(clip.getnframes())
    size = _RECORDING_S * shape.framerate * shape.sampwidth
    start = sample.rng.randrange(shape.nframes) * shape.sampwidth
    repeated = frames * (size // len(frames) + 2)
    with wave.open(buffer := io.BytesIO(), "wb") as recording:
        recording.setparams(shape)
        recording.writeframes(repeated[start : start + size - 8] + sample.rng.randbytes(8))
    return with_model(settings, file=uploads.encode_upload(buffer.getvalue()), filename="a.wav")
