"""A model of an engine on a virtual clock: a minute's benchmark takes a fraction of a second."""

import asyncio
import itertools
import math
import random
import selectors

from workergate.bus.signals import TokenCounts
from workergate_bencher.engine.metrics import Reading
from workergate_bencher.measure.context import RequestSize
from workergate_bencher.measure.load_generator import now
from workergate_bencher.measure.method import Measurement, Plan
from workergate_bencher.measure.steps import Call, Readings

FULL_TOKENS = 500
FULL_PROMPT_TOKENS = 300
BYTES_A_TOKEN = 5


class _TimeSkipper(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "every task waits, and no timer will wake one"
        self.now += timeout
        return []


class _VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._skipper = _TimeSkipper()
        super().__init__(self._skipper)

    def time(self):
        return self._skipper.now


def run_virtually(coroutine):
    loop = _VirtualLoop()
    try:
        return loop.run_until_complete(coroutine)
    finally:
        loop.close()


class SimulatedEngine:
    """`slots` requests run at once, first come first served, each at `token_s` a token.

    `crowding`: each further running request slows the others by this share, as batching does.
    `stops_early`: the least share of its tokens that a reply holds. `fails`: the share that fail.
    `prompt_s`: the time to read a prompt's token, in which the whole engine does nothing else.
    `context`: each token before it slows an answer's token by this share.
    """

    full_workload = FULL_TOKENS
    full_size = RequestSize(FULL_PROMPT_TOKENS * BYTES_A_TOKEN, FULL_TOKENS)
    can_stop = can_vary_prompts = True
    most_prompt_tokens = math.inf
    streams_tokens = True  # Otherwise a stream has 11 chunks, whatever its length.

    def __init__(
        self,
        slots,
        token_s,
        crowding=0.0,
        jitter=0.0,
        stops_early=1.0,
        fails=0.0,
        prompt_s=0.0,
        context=0.0,
    ):
        self.prompt_s, self._context = prompt_s, context
        self._reader, self._read_s = asyncio.Lock(), 0.0
        self.capacity = slots / (token_s * (1 + crowding * (slots - 1)))
        self.open = self.running = self.most_open = self.requests = self.written = 0
        self._slots = asyncio.Semaphore(slots)
        self._token_s, self._crowding, self._jitter = token_s, crowding, jitter
        self._stops_early, self._fails = stops_early, fails
        self._kv_per_token = 0.5 / (slots * FULL_TOKENS)
        self._held_tokens = 0
        self._rng = random.Random(slots)

    def slowdown(self, running):
        return 1 + self._crowding * (running - 1)

    async def proportional_scale(self, scale):
        return max(scale, 8 / FULL_TOKENS)

    async def send(self, scale):
        return await self._call(round(FULL_PROMPT_TOKENS * scale), round(FULL_TOKENS * scale))

    async def send_prompt(self, words, tokens=1, on_events=None):
        if words > self.most_prompt_tokens:
            return Call(began_at=now(), ended_at=now(), workload=1, failure="too long")
        return await self._call(words, tokens, streamed=tokens > 1, on_events=on_events)

    def cost_s(self, prompt, answer, cached=0):
        """The true time that a request takes of the saturated engine."""
        writing = answer * (1 + self._context * (prompt + answer / 2)) / self.capacity
        return (prompt - cached) * self.prompt_s + writing

    async def _call(self, prompt, asked, streamed=False, on_events=None):
        began_at, chunks_at = now(), []
        tokens = max(round(asked * self._rng.uniform(self._stops_early, 1)), 1)
        self.requests += 1
        self.open += 1
        self.most_open = max(self.most_open, self.open)

        def on_tokens(_):
            chunks_at.append(now())
            if on_events and self.streams_tokens:
                on_events(1)

        try:
            generate = self._stream if on_events and self.streams_tokens else self.generate
            first_byte_at = await generate(prompt, tokens, on_tokens if streamed else None)
        finally:
            self.open -= 1
        failed = self._rng.random() < self._fails
        return Call(
            began_at=began_at,
            ended_at=now(),
            workload=asked,
            delivered=0 if failed else tokens,
            prompt_tokens=prompt,
            prompt_bytes=prompt * BYTES_A_TOKEN,
            first_byte_at=first_byte_at,
            gaps_s=[b - a for a, b in itertools.pairwise(chunks_at)],
            failure="out of memory" if failed else "",
        )

    async def generate(self, prompt, tokens, on_tokens=None, cached=0):
        """Returns the time of the first token."""
        async with self._slots:
            self.running += 1
            self._held_tokens += tokens
            try:
                luck = 1 + self._rng.uniform(-self._jitter, self._jitter)
                chunks_at = []
                if self.prompt_s:
                    async with self._reader:
                        await self._read(prompt - cached)
                luck *= 1 + self._context * (prompt + tokens / 2)
                for share in (0, *[0.1] * 10) if on_tokens else (0.05, 0.45, 0.5):
                    token_s = self._token_s * self.slowdown(self.running)
                    await self._write_for(share * tokens * token_s * luck)
                    if on_tokens:
                        on_tokens(share * tokens or 0.01)
                    chunks_at.append(now())
                return chunks_at[0]
            finally:
                self.running -= 1
                self._held_tokens -= tokens

    def tokens_per_event(self):
        return 1

    async def _stream(self, prompt, tokens, on_tokens):
        """This is `generate` token by token, which is too slow for a whole benchmark."""
        async with self._slots:
            self.running += 1
            try:
                if self.prompt_s:
                    async with self._reader:
                        await self._read(prompt)
                first_at = now()
                for written in range(tokens):
                    if written % self.tokens_per_event() == 0:
                        on_tokens(1)
                    self.written += 1
                    luck = 1 + self._rng.uniform(-self._jitter, self._jitter)
                    luck *= 1 + self._context * (prompt + written)
                    await self._write_for(self._token_s * self.slowdown(self.running) * luck)
                return first_at
            finally:
                self.running -= 1

    async def _read(self, tokens):
        began_at, reading_s = now(), tokens * self.prompt_s
        self._read_s += reading_s
        try:
            await asyncio.sleep(reading_s)
        finally:  # the client may have left
            self._read_s -= reading_s - (now() - began_at)

    async def _write_for(self, seconds):
        """And for as long again as prompts have been read meanwhile."""
        while seconds > 0:
            read_s = self._read_s
            await asyncio.sleep(seconds)
            seconds = self._read_s - read_s

    def measure(self, metrics=True, seconds=60, **plan):
        readings = Readings()

        async def sample():
            while metrics:
                await asyncio.sleep(0.101)
                kv_usage = self._held_tokens * self._kv_per_token
                waiting = self.open - self.running
                readings.taken.append(
                    Reading(
                        waiting=waiting,
                        running=self.running,
                        kv_usage=kv_usage,
                        tokens=TokenCounts(answer=self.written),
                    )
                )

        async def run():
            sampler = asyncio.create_task(sample())
            try:
                measurement = Measurement(Plan(seconds=seconds, **plan), self, readings, print)
                return await measurement.run()
            finally:
                sampler.cancel()
                await asyncio.wait([sampler])

        return run_virtually(run())
