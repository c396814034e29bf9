"""This module makes benchmark prompts: a short shared prefix, as in real traffic, then new text."""

from workergate.hooks import Sample

SYSTEM_PROMPT = "You are a storyteller who writes at great length."


def question(sample: Sample, words: int = 250) -> str:
    # The new words come first, so that a prefix cache holds no more than the system prompt.
    return f"{sample.words(sample.scaled(words, 12))}. Tell a very long story with these words."


def prompt(sample: Sample) -> str:
    return f"{SYSTEM_PROMPT}\n\n{question(sample)}\n\n"


def messages(sample: Sample, words: int = 250) -> list[dict[str, str]]:
    return [
        {"role": "system", "content": SYSTEM_PROMPT},
        {"role": "user", "content": question(sample, words)},
    ]


def text(sample: Sample, chars: int) -> str:
    return sample.words(chars // 4 + 1)[:chars]


def scene(sample: Sample) -> str:
    return f"A detailed picture of {sample.words(7)}"
