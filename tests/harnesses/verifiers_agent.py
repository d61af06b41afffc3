"""Plays a task of verifiers in two turns. With the row's client "train", that tokenizes and takes the token route."""

import os

import verifiers.v1 as vf


class Counting(vf.Task):
    @vf.reward
    async def letters(self, trace):
        return sum((message.content or "").count("x") for message in trace.assistant_messages)


async def run(row):
    client = {"type": row["client"], "base_url": os.environ["OPENAI_BASE_URL"], "api_key_var": "OPENAI_API_KEY"}
    settings = {"harness": {"id": "null"}, "runtime": {"type": "subprocess"}, "sampling": {"max_tokens": 6}}
    agent = vf.make_agent(vf.AgentConfig(model=row["model"], client=client, **settings))
    async with agent.interaction(Counting(vf.TaskData(prompt="Say x."))) as interaction:
        await interaction.turn()
        await interaction.turn("Again.")
    assert interaction.trace.ok, interaction.trace.errors
    return interaction.trace.reward
