"""Runs in a pod: `openai` clients that stream without a pause, and never try again.

When its input closes, each asks once more, and it prints what became of the requests.
"""

import collections
import json
import os
import sys
import threading

from openai import OpenAI

clients, tokens = map(int, sys.argv[1:])
outcomes, stopping = [], threading.Event()


def keep_asking():
    client = OpenAI(base_url="http://wg-gateway:8080/v1", max_retries=0, timeout=120)
    question = [{"role": "user", "content": "Count from one to fifty."}]
    length, is_last = {"max_tokens": tokens, "ignore_eos": True}, False
    while not is_last:
        is_last = stopping.is_set()
        try:
            stream = client.chat.completions.create(
                model=os.environ["MODEL"], messages=question, stream=True, extra_body=length
            )
            reasons = [choice.finish_reason for event in stream for choice in event.choices]
            outcomes.append("whole" if reasons[-1] else "no end")
        except Exception as error:
            outcomes.append(f"{error!r:.200} from {error.__cause__!r:.100}")
            stopping.wait(1)


threads = [threading.Thread(target=keep_asking) for _ in range(clients)]
for each in threads:
    each.start()
sys.stdin.read()
stopping.set()
for each in threads:
    each.join()
print(json.dumps(collections.Counter(outcomes)))
