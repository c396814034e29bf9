"""A prefill asks an engine to go on from a text, by putting that text at the end of the prompt."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec

from workergate.payloads.payload import first_number
from workergate.payloads.request_size import count_prompts_and_answers
from workergate.vast.extensions import OfferedRoute
from workergate_router.resuming.seam import CannotContinueError

Fields = Mapping[str, msgspec.Raw]

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"

_QUESTION = "Tell me a story:"
_CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}
# A probe keeps these fields, because they change how the engine lays out a prompt.
_TEMPLATE_FIELDS = (
    *("model", "chat_template", "chat_template_kwargs"),
    *("reasoning", "reasoning_effort", "thinking", "think"),
)
_LIMITS = (
    *("max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict"),
    *("min_tokens", "min_new_tokens"),
)
# Most engines would begin such a format again, in the middle of the answer.
_GRAMMARS = (
    *("grammar", "json_schema", "regex", "ebnf", "structured_outputs", "output_format"),
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
)
_FORMAT_HOLDERS = ("response_format", "text", "output_config")
_has_format = re.compile(rb'"type"\s*:\s*"(?!text")').search
_is_free_choice = re.compile(rb'(\{\s*"type"\s*:\s*)?"(auto|none)"').match
# Without a parser, an engine streams these as text, and its template rewrites them in a prefill.
_has_markup = re.compile(r"</?think>|<tool_call>|\[TOOL_CALLS\]|\[/?THINK\]").search


class Prefill:
    """This one is for chat completions."""

    path = CHAT
    needs_trial = True
    _conversation = "messages"
    _limit = "max_tokens"

    def __init__(self, fields: Fields) -> None:
        self._fields: dict[str, Any] = dict(fields)
        self._flags: dict[str, Any] = dict(_CONTINUE)
        self._turns: list[Any] = []
        self._begun = ""  # the client's own prefill
        self._read_request(fields)

    def probe(self, text: str) -> dict[str, Any]:
        """Return a tiny request whose prompt's tokens show what the engine makes of `text`."""
        kept = {name: self._fields[name] for name in _TEMPLATE_FIELDS if name in self._fields}
        question = [{"role": "user", "content": _QUESTION}]
        asked = self._with_answer(question, text) if text else {self._conversation: question}
        return kept | asked | {self._limit: 1}

    def continuation(self, text: str, tokens: int, *, is_muted: bool) -> dict[str, Any]:
        """Return the request for the rest of an answer that has `text`, of `tokens` so far."""
        limits = {name: first_number(self._fields, [name]) for name in _LIMITS}
        lowered = {name: max(int(limit) - tokens, 1) for name, limit in limits.items() if limit}
        if is_muted:
            lowered = dict.fromkeys([*lowered, self._limit], 1)
        return self._fields | lowered | self._with_answer(self._turns, self._begun + text)

    def _read_request(self, fields: Fields) -> None:
        self._turns = list(msgspec.json.decode(fields[self._conversation], type=list[msgspec.Raw]))
        last = msgspec.json.decode(self._turns[-1], type=dict[str, Any])
        if last.get("role") == "assistant":
            self._begun = _plain_text(last["content"])
            self._turns.pop()
            # Engines differ on whether that was a prefill. With its own flags, a trial shows it.
            self._flags = {name: fields[name] for name in _CONTINUE if name in fields}
        elif fields.get("add_generation_prompt") == msgspec.Raw(b"false"):
            raise CannotContinueError("it does not answer as the assistant")

    def _with_answer(self, turns: list[Any], text: str) -> dict[str, Any]:
        return {self._conversation: [*turns, {"role": "assistant", "content": text}]} | self._flags


class _Completions(Prefill):
    path = COMPLETIONS
    needs_trial = False

    def probe(self, text: str) -> dict[str, Any]:
        kept = {name: self._fields[name] for name in ("model",) if name in self._fields}
        return kept | {"prompt": _QUESTION + text, self._limit: 1}

    def _read_request(self, fields: Fields) -> None:
        prompt = msgspec.json.decode(fields["prompt"], type=str | tuple[str])
        self._begun = prompt if isinstance(prompt, str) else prompt[0]

    def _with_answer(self, turns: list[Any], text: str) -> dict[str, Any]:
        return {"prompt": text}


class _Messages(Prefill):
    path = MESSAGES


class _MessagesAsChat(Prefill):
    """vLLM continues no Messages, but a conversation of plain text is a chat as well."""

    def _read_request(self, fields: Fields) -> None:
        if is_set(fields, "tools"):
            raise CannotContinueError("it has tools")
        turns = msgspec.json.decode(fields["messages"], type=list[dict[str, Any]])
        if is_set(fields, "system"):
            turns.insert(0, {"role": "system", "content": msgspec.json.decode(fields["system"])})
        if turns[-1]["role"] == "assistant":
            raise CannotContinueError("it has a prefill of its own")
        self._turns = [{"role": t["role"], "content": _plain_text(t["content"])} for t in turns]
        same = ("model", "max_tokens", "stream", "temperature", "top_p", "top_k", "cache_salt")
        renamed = {name: name for name in (*same, "chat_template_kwargs")} | {
            "stop_sequences": "stop"
        }
        self._fields = {new: fields[old] for old, new in renamed.items() if old in fields}
        self._fields["stream_options"] = {"include_usage": True}


class _Responses(Prefill):
    path = RESPONSES
    _conversation = "input"
    _limit = "max_output_tokens"

    def probe(self, text: str) -> dict[str, Any]:
        return super().probe(text) | {"store": False}

    def _read_request(self, fields: Fields) -> None:
        given = msgspec.json.decode(fields["input"], type=str | list[dict[str, Any]])
        self._turns = [{"role": "user", "content": given}] if isinstance(given, str) else given
        if self._turns[-1].get("role") == "assistant":
            raise CannotContinueError("it has a prefill of its own")

    def _with_answer(self, turns: list[Any], text: str) -> dict[str, Any]:
        part = {"type": "output_text", "text": text, "annotations": []}
        message = {"type": "message", "id": "msg_0", "role": "assistant", "status": "in_progress"}
        return {"input": [*turns, message | {"content": [part]}]}


_BY_PATH: dict[str, tuple[type[Prefill], ...]] = {
    CHAT: (Prefill,),
    COMPLETIONS: (_Completions,),
    MESSAGES: (_Messages, _MessagesAsChat),
    RESPONSES: (_Responses,),
}


def prefills_for(path: str, fields: Fields, text: str) -> list[Prefill]:
    """Return the ways to continue this answer, the best first, or raise CannotContinueError."""
    if has_several_answers(fields):
        raise CannotContinueError("it has several choices")
    has_format = any(_has_format(fields.get(name, b"")) for name in _FORMAT_HOLDERS)
    is_forced = is_set(fields, "tool_choice") and not _is_free_choice(fields["tool_choice"])
    if has_format or is_forced or any(is_set(fields, name) for name in _GRAMMARS):
        raise CannotContinueError("it must follow a format")
    if is_set(fields, "echo"):
        raise CannotContinueError("it echoes its prompt")
    if path != COMPLETIONS and _has_markup(text):
        raise CannotContinueError("it has a tool call or reasoning")
    prefills, reasons = [], []
    for kind in _BY_PATH[path]:
        try:
            prefills.append(kind(fields))
        except CannotContinueError as reason:
            reasons.append(str(reason))
        except (LookupError, TypeError, ValueError, RecursionError):
            reasons.append("its prompt has an unusual form")
    if not prefills:
        raise CannotContinueError(reasons[0])
    return prefills


def has_several_answers(fields: Fields) -> bool:
    copies = (first_number(fields, [name]) or 1 for name in ("n", "best_of", "n_cmpl"))
    prompts, _ = count_prompts_and_answers(fields, OfferedRoute("", prompt=("prompt",)))
    return max(prompts, *copies) > 1


def is_set(fields: Fields, name: str) -> bool:
    raw = fields.get(name)
    return raw is not None and (len(raw) > 5 or bytes(raw) not in (b"null", b"false", b'""', b"[]"))


def _plain_text(content: Any) -> str:
    """Return a message's text. Raise TypeError or KeyError if it holds anything else."""
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)
