"""This chat client uses only the standard library, so it starts quickly. The tests' agents import a copy of it."""

import json
import os
import urllib.error
import urllib.request

OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Client:
    def __init__(self, base_url=None, api_key=None):
        self.url = (base_url or os.environ["OPENAI_BASE_URL"]).removesuffix("/v1")
        self.key = api_key or os.environ["OPENAI_API_KEY"]
        self.told = []

    def send(self, path, body=None, headers=None, timeout=120):
        """Returns the status and the body."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        request = urllib.request.Request(
            self.url + path, data, {"Authorization": f"Bearer {self.key}"} | (headers or {})
        )
        try:
            with OPENER.open(request, timeout=timeout) as response:
                return response.status, json.load(response)
        except urllib.error.HTTPError as error:
            return error.code, json.load(error)

    def post(self, path, body, **options):
        status, reply = self.send(path, body, **options)
        assert status == 200, reply
        return reply

    def complete(self, messages, headers=None, **parameters):
        """Returns the reply, and notes the ids and the log-probs of each choice."""
        body = {"messages": messages, "return_token_ids": True, "logprobs": True} | parameters
        reply = self.post("/v1/chat/completions", body, headers=headers)
        for choice in reply["choices"]:
            logprobs = [entry["logprob"] for entry in choice["logprobs"]["content"]]
            told = {
                "prompt_ids": reply["prompt_token_ids"],
                "completion_ids": choice["token_ids"],
                "logprobs": logprobs,
            }
            self.told.append(told)
        return reply

    def say(self, messages, **parameters):
        return self.complete(messages, **parameters)["choices"][0]["message"]


def user(text):
    return {"role": "user", "content": text}
