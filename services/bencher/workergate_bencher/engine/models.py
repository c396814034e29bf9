"""These pure functions decide which of the models that an engine lists are this worker's own.

An engine may list models that it has not loaded: Ollama lists all that are on its disk. So another
entry counts only if the listing ties it to the worker's model, by `root`, `parent` or `aliases`.
"""

from collections.abc import Sequence

import msgspec
from msgspec import Struct

# Ollama lists a model with this tag, and serves it with or without the tag.
_DEFAULT_TAG = ":latest"


class _LlamaDetails(Struct, frozen=True):
    n_ctx: int | None = None  # the context length of one slot


class ListedModel(Struct, frozen=True):
    """This is one entry of `/v1/models`."""

    id: str
    root: str | None = None  # where its weights come from
    parent: str | None = None  # the model that it is an adapter of
    aliases: tuple[str, ...] | None = None
    max_model_len: int | None = None
    meta: _LlamaDetails | None = None

    @property
    def names(self) -> tuple[str, ...]:
        names = self.id, self.id.removesuffix(_DEFAULT_TAG), *(self.aliases or ())
        return tuple(filter(None, names))

    @property
    def context_length(self) -> int | None:
        length = self.max_model_len or (self.meta and self.meta.n_ctx)
        return length if length and length > 0 else None


def parse_listing(body: bytes) -> list[ListedModel]:
    """Raise ValueError, LookupError or TypeError unless the body is in OpenAI's format."""
    return [_parse_entry(entry) for entry in msgspec.json.decode(body)["data"] if entry["id"]]


def find_model(listing: Sequence[ListedModel], name: str) -> ListedModel | None:
    """Return the entry with that name. Ollama ignores case, so an inexact match comes second."""
    exact = (model for model in listing if name in model.names)
    inexact = (model for model in listing if name.lower() in map(str.lower, model.names))
    by_weights = (model for model in listing if model.root == name)
    return next(exact, None) or next(inexact, None) or next(by_weights, None)


def offered_models(listing: Sequence[ListedModel], name: str) -> dict[str, int | None]:
    """Return `name`, then its other names and its adapters, each with its context length."""
    own = find_model(listing, name)
    if own is None:
        # The engine lists the model under another name, such as a path, which clients need not see.
        bases = [model for model in listing if not model.parent]
        is_only_model = len({_weights_of(model, listing) for model in bases}) == 1
        return {name: bases[0].context_length if is_only_model else None}
    weights = _weights_of(own, listing)
    family = [model for model in listing if _weights_of(model, listing) == weights]
    inherited = next((model.context_length for model in family if not model.parent), None)
    return {name: own.context_length or inherited} | {
        each: model.context_length or inherited for model in family for each in model.names
    }


def _parse_entry(entry: dict[str, object]) -> ListedModel:
    try:
        return msgspec.convert(entry, ListedModel, strict=False)
    except msgspec.ValidationError:  # Another server may use these fields for something else.
        return msgspec.convert({"id": entry["id"]}, ListedModel)


def _weights_of(model: ListedModel, listing: Sequence[ListedModel]) -> str:
    """Return what a model has in common with its other names and its adapters."""
    base = next((each for each in listing if each.id == model.parent), model)
    return base.parent or base.root or base.id
