"""A game of up to three turns: a rock falls on one side, and the player has to jump to the other."""

import random

from openai import OpenAI
from openai.types.chat import ChatCompletionMessageParam

RULES = "Rocks are falling. Jump to the other side. Answer with one word: left or right."
SIDES = ("left", "right")
TURNS = 3


def run(base_url: str, api_key: str) -> float:
    """Plays one game, and returns the share of the rocks that the player has dodged."""
    messages: list[ChatCompletionMessageParam] = [{"role": "system", "content": RULES}]
    with OpenAI(base_url=base_url, api_key=api_key) as client:
        for turn in range(TURNS):
            rock, safe = random.sample(SIDES, 2)
            messages.append({"role": "user", "content": f"A rock falls on the {rock}. Left or right?"})
            reply = client.chat.completions.create(model="policy", messages=messages, max_tokens=4)
            move = reply.choices[0].message.content or ""
            if safe not in move.lower() or rock in move.lower():
                return turn / TURNS
            messages.append({"role": "assistant", "content": move})
    return 1.0
