"""These hooks serve the speech, sound and transcription routes of OpenAI-compatible engines."""

import io
import wave
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import PurePath
from typing import Any

import msgspec

from workergate.engines import prompts, uploads
from workergate.engines.openai import BATCH_SIZE, in_reference_units, scaled_size, with_model
from workergate.hooks import (
    File,
    Form,
    Payload,
    PayloadError,
    Sample,
    Settings,
    Value,
    as_payload,
    encode_json,
)
from workergate.runtime.paths import CONFIG_DIR

_SPEECH_CHARS = 500  # This is the reference request. Cloning a voice costs as much again.
_RECORDING_S = 30  # This is the reference request: one window of Whisper.
_BYTES_PER_S = {"audio/wav": 32_000, "audio/flac": 12_000, "audio/ogg": 8_000, "audio/webm": 8_000}
_OTHER_BYTES_PER_S = 16_000
# The clip is a sentence spoken by eSpeak NG. Noise would leave a transcriber's decoder idle, and so
# overstate its speed.
_SPOKEN_CLIP = CONFIG_DIR / "engines/speech.wav"


def _voices(payload: Payload) -> Iterator[Value]:
    yield from uploads.listed(payload.value("ref_audio"))
    yield payload.value("ref_audio_2")
    for item in uploads.listed(payload.value("references")):
        yield item.fields().value("audio_path") if item.is_object else item


def _chars(payload: Payload) -> int:
    return sum(map(len, payload.value("input").pieces()))


def _empty_voices(payload: Payload) -> dict[str, Any]:
    """Return the changes that set empty voices to null. An engine would take them for paths."""
    voices = map(payload.value, ("ref_audio", "ref_audio_2"))
    return {voice.name: None for voice in voices if voice.is_text and voice.is_empty}


def _changed(payload: Payload, changes: dict[str, Any]) -> Payload:
    return payload.with_fields(**changes) if changes else payload


def parse_speech(payload: Payload, _: Settings) -> Payload:
    uploads.check_request_size(payload)
    uploads.check_references(_voices(payload), "ref_audio")
    return _changed(payload, _empty_voices(payload))


def speech_workload(parsed: Mapping[str, Any], settings: Settings) -> float:
    payload = as_payload(parsed)
    voices = sum(not voice.is_empty for voice in _voices(payload))
    return in_reference_units(_chars(payload) + voices * _SPEECH_CHARS, _SPEECH_CHARS, settings)


def parse_speech_batch(payload: Payload, _: Settings) -> Payload:
    uploads.check_request_size(payload)
    uploads.check_references(_voices(payload), "ref_audio")
    items = uploads.listed(payload.value("items"))
    if not payload.value("items").is_list or not all(item.is_object for item in items):
        raise PayloadError('items must be a list of objects such as {"input": "Hello"}')
    changes, has_empty_voice = _empty_voices(payload), False
    # Split one item at a time, because split objects take memory.
    for item in map(Value.fields, items):
        uploads.check_references(_voices(item), "ref_audio")
        has_empty_voice |= bool(_empty_voices(item))
    if has_empty_voice:
        cleaned = (_changed(item, _empty_voices(item)) for item in map(Value.fields, items))
        changes["items"] = msgspec.Raw(encode_json([msgspec.Raw(item.raw) for item in cleaned]))
    return _changed(payload, changes)


def speech_batch_workload(parsed: Mapping[str, Any], settings: Settings) -> float:
    payload, chars = as_payload(parsed), 0
    for item in map(Value.fields, uploads.listed(payload.value("items"))):
        clones = not (item.value("ref_audio").is_empty and payload.value("ref_audio").is_empty)
        chars += _chars(item) + _SPEECH_CHARS * clones
    return in_reference_units(chars, _SPEECH_CHARS, settings)


def parse_recording(payload: Payload, _: Settings) -> Form:
    form = uploads.as_form(payload, {"file": uploads.Upload("filename", uploads.AUDIO)})
    if form.get("file") is None:
        raise PayloadError("file is missing; send the recording as base64")
    return form


def recording_workload(form: Form, settings: Settings) -> float:
    file = form.get("file")
    if not isinstance(file, File):  # A route with `files` has not checked it.
        raise PayloadError("file is missing; upload the recording")
    return in_reference_units(_duration_s(file), _RECORDING_S, settings)


def _duration_s(file: File) -> float:
    damaged = (wave.Error, EOFError, RuntimeError, ZeroDivisionError)
    with suppress(*damaged), wave.open(io.BytesIO(file.content)) as audio:
        # A streaming recorder does not know the length, and writes 0 or the maximum in the header.
        frames_held = len(file.content) // (audio.getsampwidth() * audio.getnchannels())
        return float(min(audio.getnframes() or frames_held, frames_held) / audio.getframerate())
    # Clients declare one format in several ways, such as video/webm or audio/webm;codecs=opus.
    usual_type = uploads.AUDIO.get(PurePath(file.name).suffix[1:].lower(), file.content_type)
    return len(file.content) / _BYTES_PER_S.get(usual_type, _OTHER_BYTES_PER_S)


def _spoken(settings: Settings, **payload: Any) -> Mapping[str, Any]:
    # There is no default, because engines share no voice name.
    voice = settings.benchmark_speech_voice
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
    """Return the clip, repeated from a random starting point, because engines cache by content."""
    with wave.open(str(_SPOKEN_CLIP)) as clip:
        shape, frames = clip.getparams(), clip.readframes(clip.getnframes())
    size = _RECORDING_S * shape.framerate * shape.sampwidth
    start = sample.rng.randrange(shape.nframes) * shape.sampwidth
    repeated = frames * (size // len(frames) + 2)
    with wave.open(buffer := io.BytesIO(), "wb") as recording:
        recording.setparams(shape)
        recording.writeframes(repeated[start : start + size - 8] + sample.rng.randbytes(8))
    return with_model(settings, file=uploads.encode_upload(buffer.getvalue()), filename="a.wav")
