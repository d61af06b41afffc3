"""Defines the environment of agent_step.py, as TRL takes it, and an agent that plays it through OpenAI's client."""

import random
from typing import Any


class Environment:
    """Answers each turn with `answer_words` words of one token each."""

    def reset(self, words: list[str], answer_words: int, **_: Any) -> None:
        self.words, self.answer_words = words, answer_words

    def step(self) -> str:
        """Takes a step."""
        return "".join(random.choices(self.words, k=self.answer_words))

    def get_reward(self) -> float:
        return random.random()


def run(row: dict[str, Any], base_url: str, api_key: str) -> dict[str, float]:
    # TRL's side has no such package.
    from openai import OpenAI

    environment, messages, computed = Environment(), row["prompt"], 0
    environment.reset(**row)
    client: Any = OpenAI(base_url=base_url, api_key=api_key)
    for _ in range(row["turns"]):
        reply = client.chat.completions.create(model="policy", messages=messages, max_tokens=row["turn_tokens"])
        computed += reply.usage.prompt_tokens - reply.usage.prompt_tokens_details.cached_tokens
        said = {"role": "assistant", "content": "Done."} if row["rewrites"] else reply.choices[0].message
        messages += [said, {"role": "tool", "content": environment.step()}]
    return {"score": environment.get_reward(), "computed_context": computed}
