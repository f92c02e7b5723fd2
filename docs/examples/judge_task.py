"""A judge ranks each group's replies. It is any server with OpenAI's chat API, such as vllm serve.

Give this file as --task and as --data, with `--task-args url=URL/v1 judge=MODEL`.
Ranks always average 0.5, so there is nothing to evaluate: add `--eval-every 0`.
"""

import json
import re
from threading import Lock

import requests

ASK = "Rank these replies to the request, best first. Answer with a JSON list of their numbers.\n"


def problems():
    things = "rain bread trains owls snow clocks rivers kites moss lamps bees maps".split()
    return [{"request": f"Write one vivid sentence about {thing}."} for thing in things]


def build_prompt(problem, replies=()):
    return [{"role": "user", "content": problem["request"]}]


def ranking(problem, texts):
    """The replies' numbers, best first, or None if the judge did not list each exactly once."""
    content = ASK + json.dumps({"request": problem["request"], "replies": dict(enumerate(texts))})
    request = {"model": problem["judge"], "messages": [{"role": "user", "content": content}]}
    response = requests.post(f"{problem['url']}/chat/completions", json=request, timeout=100)
    response.raise_for_status()
    verdict = response.json()["choices"][0]["message"]["content"]
    lists = re.findall(r"\[[0-9, \n]*\]", verdict)
    order = [int(number) for number in re.findall("[0-9]+", lists[-1])] if lists else []
    return order if sorted(order) == list(range(len(texts))) else None


def reward(problem, replies, episode, group):
    if episode.evaluating or len(group) == 1:  # ranks always average 0.5, so they score nothing
        return {"rank": None}
    shared = group[0].state
    with shared.setdefault("lock", Lock()):  # the first call asks the judge, for the whole group
        if "order" not in shared:
            shared["order"] = ranking(problem, [e.replies[-1] for e in group])
    if shared["order"] is None:  # the group ties, and so teaches nothing wrong
        return {"rank": None, "_judged": 0}
    place = [group[number] is episode for number in shared["order"]].index(True)
    return {"rank": 1 - place / (len(group) - 1), "_judged": 1}
