"""A request's tokens are the engine's counts where the reply has them, and otherwise estimates."""

from workergate.payloads.reply_stats import Counts, ReplyStats, stated_counts
from workergate.payloads.request_size import size_of
from workergate_router.attempt import Attempt
from workergate_router.request import Payload


def count_tokens(payload: Payload, attempt: Attempt, reply_stats: ReplyStats) -> Counts | None:
    """Count the tokens of a reply, or of a request whose client left before the reply came."""
    route, offer = attempt.route, attempt.worker.offer
    # A route without prompt fields, such as /tokenize, may return counts of tokens that it never
    # processed. So there only a `usage` object is trusted.
    if not route.prompt:
        return stated_counts(reply_stats.usage_object())
    usage = reply_stats.usage()
    if usage.prompt and usage.answer is not None and not route.usage_of_one:
        return stated_counts(usage)  # this usual case skips `size_of`, which scans the prompt
    size, rates = size_of(payload.fields, route, payload.token_limit), offer.token_rates
    assumed = size.answers * min(rates.per_answer, size.limit) if reply_stats.pieces else 0
    counts = reply_stats.counts(
        usage, size, rates, counts_one_answer=route.usage_of_one, assumed_answer=assumed
    )
    if counts.prompt_is_estimate and (context := offer.context_lengths.get(attempt.model)):
        counts.prompt = min(counts.prompt, context * size.prompts)
    return counts
