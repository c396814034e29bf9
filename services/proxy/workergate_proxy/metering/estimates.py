"""This module estimates a request's cost when it arrives, and learns from its reply.

There is no tokenizer. A prompt's tokens are estimated from its bytes, and an answer's from recent
answers with a similar token limit. This runs for every request, so it uses comparisons in place of
`min`, which takes five times as long.
"""

import math

from workergate.payloads.reply_stats import Counts
from workergate.payloads.request_size import Size
from workergate.profiles.routes import MAX_WORKLOAD, EngineRequest, LoadedRoute
from workergate_proxy.metering.learned import Learned
from workergate_proxy.metering.request_cost import RequestCost

_FIRST_ANSWER_TOKENS = 500  # until replies say otherwise
_USUAL_CONTEXT_TOKENS = 8192
_LONGEST_PROMPT_KEPT = 0.99  # the longest prompt seen fades by this factor at each request
_SAMPLES_A_TICK = 256  # far more than an average holds, so further ones would only cost time
_FEWEST_SAMPLE_BYTES = 512  # a smaller prompt is mostly its chat template
_FEWEST_SAMPLE_EVENTS = 16  # a shorter stream is mostly its opening and its closing


class Estimates:
    def __init__(self, learned: Learned, prompt_workload: float) -> None:
        self.context_length = 0  # in tokens; 0: the engine does not say
        self._learned = learned
        self._prompt_workload = prompt_workload  # of a token
        self.tick()

    def tick(self) -> None:
        self.rates = self._learned.token_rates
        self._samples_left = _SAMPLES_A_TICK

    def estimate(self, route: LoadedRoute, request: EngineRequest) -> RequestCost:
        learned, size = self._learned, request.size
        if size is None or (prompt_token := learned.costs.prompt_token) is None:
            return self._estimate_by_formula(route, request)
        limit, answers = size.limit, size.answers
        # Requests whose token limits are within a factor of two are taken to be of one kind.
        kind = route.path, None if limit == math.inf else math.frexp(limit)[1]
        usual = learned.kinds.get(kind)
        answer = usual.value if usual else min(request.workload, _FIRST_ANSWER_TOKENS)
        decode = answers * (answer if answer < limit else limit)
        if (most := answers * limit) > MAX_WORKLOAD:
            most = MAX_WORKLOAD
        tokens = self.possible_prompt(self.rates.prompt_tokens(size), size)
        workload = tokens * learned.uncached_share.value * self._prompt_workload + decode
        prefill = tokens * learned.prefilled_share.value * prompt_token
        for_hook = request if route.spec.delivered else None
        return RequestCost(route, workload, prefill, decode, most, size, kind, for_hook)

    def possible_prompt(self, tokens: float, size: Size) -> float:
        """Bound a guess by what the engine can take. It will refuse or cut a longer prompt."""
        if tokens <= (self.context_length or _USUAL_CONTEXT_TOKENS):
            return tokens
        if tokens <= self.context_length * size.prompts:
            return tokens
        proven = max(2 * self._learned.longest_prompt, _USUAL_CONTEXT_TOKENS)
        return min(tokens, min(proven, self.context_length or proven) * size.prompts)

    def learn_tokens(
        self, cost: RequestCost, counts: Counts, uncached: float, prefilled: float
    ) -> None:
        """Learn from a whole reply. `uncached` and `prefilled` are tokens of its prompt."""
        learned, size, prompt = self._learned, cost.size, counts.prompt
        assert size
        self._samples_left -= 1
        if self._samples_left < 0 and cost.kind in learned.kinds:
            return
        if prompt:
            learned.uncached_share.add(uncached / prompt, prompt)
            learned.prefilled_share.add(prefilled / prompt, prompt)
        # An estimated prompt proves only the length that the engine had time to prefill.
        proven = (
            min(prefilled if counts.prompt_is_estimate else prompt, size.text_bytes) / size.prompts
        )
        learned.longest_prompt = max(proven, _LONGEST_PROMPT_KEPT * learned.longest_prompt)
        is_all_text = not (counts.prompt_is_estimate or size.files) and prompt <= size.text_bytes
        if is_all_text and size.text_bytes >= _FEWEST_SAMPLE_BYTES:
            learned.tokens_per_byte.add(prompt / size.text_bytes, prompt)
        if counts.answer and cost.events >= _FEWEST_SAMPLE_EVENTS and not counts.answer_is_estimate:
            learned.tokens_per_event.add(counts.answer / cost.token_events, cost.token_events)
        if size.answers:
            learned.add_to_kind(cost.kind, counts.answer / size.answers)
            learned.answer_tokens.add(counts.answer / size.answers)

    def learn_workload(self, cost: RequestCost, workload: float) -> None:
        """Learn from a request that is not metered in tokens."""
        assert cost.engine_request
        if asked := cost.engine_request.workload:
            for kind in {cost.kind, (cost.route.path, None)}:
                self._learned.add_to_kind(kind, min(workload / asked, MAX_WORKLOAD))

    def _estimate_by_formula(self, route: LoadedRoute, request: EngineRequest) -> RequestCost:
        kinds, kind = self._learned.kinds, (route.path, request.likeness)
        usual = kinds.get(kind) or kinds.get((route.path, None))
        workload = min(request.workload * (usual.value if usual else 1), MAX_WORKLOAD)
        most = workload if request.likeness is None else MAX_WORKLOAD
        return RequestCost(route, workload, 0.0, workload, most, None, kind, request)
