"""Runs whose episodes an agent plays through the gateway."""

import json
import os
import shutil
import signal
import textwrap
from itertools import groupby
from pathlib import Path

import pytest
import torch
from callers import BRIEF, hermes, save_caller
from jobs import ENDLESS, Job, check_each_prompt_once, events_of, is_running, wait_until
from reference import GENTLE, SGD, check_change, check_change_in_weights, flat
from support import REWARD_PYTHON, load_model, read_lines, reference_logprobs, save_model, sets, troupe, write_run

ROWS = [{"number": i} for i in range(10)]
NO_REWARD = {"type": None, "pattern": None}
# It goes on from a reply, asks for two choices, rewrites its history, and has sub-agents that run side by side.
BRANCHING = """
    import json, uuid
    from concurrent.futures import ThreadPoolExecutor

    def run(row, base_url, api_key):
        client = Client(base_url, api_key)
        messages = [{"role": "system", "content": "Be brief. " * 8}, user(f"row {row['number']}")]
        messages += [client.say(messages, max_tokens=6, temperature=0, seed=1), user("more")]
        messages += [client.say(messages, max_tokens=5, n=2), user("again")]
        client.say(messages, max_tokens=7, stop=["a", "e"])
        client.say([*messages[:2], {"role": "assistant", "content": "In short."}, user("and?")], max_tokens=6)
        questions = [[user(f"help {i}")] for i in range(2)]
        list(ThreadPoolExecutor(row.get("threads", 1)).map(lambda one: client.say(one, max_tokens=4), questions))
        score = sum(sum(call["completion_ids"]) for call in client.told) % 5
        with open(f"{FOLDER}/told-{uuid.uuid4().hex}.json", "w") as record:
            json.dump({"row": row["number"], "score": score, "calls": client.told}, record)
        return {"score": score, "calls": len(client.told)}
"""
TWO_TURNS = """
    import time

    def run(row, base_url, api_key):
        client, messages = Client(base_url, api_key), [user(f"row {row['number']}")]
        messages += [client.say(messages, max_tokens=8), user("more")]
        time.sleep(0.01)
        return len(client.say(messages, max_tokens=8)["content"]) % 3
"""


def write_agent(folder, model, source, rows=ROWS, agent=None, **sections):
    shutil.copy(Path(__file__).with_name("chat.py"), folder)
    (folder / "agent.py").write_text(
        f"from chat import Client, user\nFOLDER = {str(folder)!r}\n{textwrap.dedent(source)}"
    )
    agent = {"path": "agent.py", "interpreter": REWARD_PYTHON, "workers": 2, "max_context_tokens": 400} | (agent or {})
    defaults = {"reward": NO_REWARD, "rollout": {"max_new_tokens": 60}, "trainer": {"steps": 1}}
    return write_run(folder, model, rows, agent=agent, **defaults | sections)


def samples_of(folder):
    return read_lines(folder / "run/rollouts.jsonl")


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text", "qwen3_moe"])
@pytest.mark.parametrize("micro_batch_tokens", [4096, 100])
def test_the_step_follows_from_what_the_agent_was_told(tmp_path, family, micro_batch_tokens):
    folder = save_model(tmp_path / "model", family)
    trainer = SGD | GENTLE | {"steps": 1, "prompts_per_step": 2, "micro_batch_tokens": micro_batch_tokens}
    sections = {
        "trainer": trainer,
        "algorithm": {"group_size": 4},
        "rollout": {"max_new_tokens": 60, "temperature": 0.8},
        # The pieces of the trees then take their products from the sampler.
        "sync": {"max_staleness": 0 if micro_batch_tokens == 100 else 2},
    }
    troupe("train", write_agent(tmp_path, folder, BRANCHING, [row | {"threads": 2} for row in ROWS], **sections))
    records = sorted((json.loads(path.read_text()) for path in tmp_path.glob("told-*")), key=lambda one: one["row"])
    tokens = sum(len(call["completion_ids"]) for record in records for call in record["calls"])
    model = load_model(folder)
    before = flat(model)
    for _, group in groupby(records, lambda one: one["row"]):
        group = list(group)
        scores = torch.tensor([record["score"] for record in group], dtype=torch.double)
        for record, advantage in zip(group, ((scores - scores.mean()) / (scores.std() + 1e-6)).tolist(), strict=True):
            first, second = record["calls"][:2]
            assert second["prompt_ids"][: len(ids := first["prompt_ids"] + first["completion_ids"])] == ids
            for call in record["calls"]:
                log_ratios = reference_logprobs(model, call, 0.8) - torch.tensor(call["logprobs"])
                assert log_ratios.abs().max() < 1e-4
                (-advantage * log_ratios.exp().sum() / tokens).backward()
    torch.optim.SGD(model.parameters(), lr=trainer["learning_rate"]).step()
    check_change(before, model, load_model(tmp_path / "run/final"))

    (metrics,) = read_lines(tmp_path / "run/metrics.jsonl")
    assert len(records) == 8 and (metrics["micro_batches"] > 8) == (micro_batch_tokens == 100)
    assert (metrics["replayed_share"] > 0.5) == (micro_batch_tokens == 100)
    assert (metrics["episode/turns"], metrics["episode/branches"], metrics["reward/calls"]) == (7, 5, 7)
    assert 0.5 < metrics["episode/reused_share"] < 1 and metrics["agent/seconds"] > 0
    assert metrics.get("routing_mismatch", 0) == 0
    turns = samples_of(tmp_path)[0]["turns"]
    assert [turn["branch"] for turn in turns] == [0, 0, 1, 0, 2, 3, 4]
    assert [turn["follows"] for turn in turns[:5]] == [None, 0, 1, 1, 0] and "more" in turns[1]["context"]
    assert "turn 5, branch 3, from turn 1" in (tmp_path / "run/report.html").read_text()


STALE = {"run": {"deterministic": True}, "sync": {"max_staleness": 1}}


@pytest.mark.parametrize(
    ("algorithm", "layout"),
    [
        ({"name": "gspo", "decoupled": False, "clip_low": 0.5, "clip_high": 0.5}, {"ranks": 2, "shard": "full"}),
        ({"importance_weight": "sequence", "decoupled": True, "aggregation": "sequence_mean"}, {}),
        ({"advantage": "batch_std", "kl_coef": 0.5, "kl_in": "reward"}, {"ranks": 2}),
    ],
)
def test_losses_over_a_whole_sample_hold_when_its_tree_is_split(tmp_path, tiny, algorithm, layout):
    trainer = SGD | layout | {"steps": 3, "prompts_per_step": 1, "micro_batch_tokens": 100, "learning_rate": 0.05}
    troupe(
        "train",
        write_agent(tmp_path, tiny, BRANCHING, trainer=trainer, algorithm=algorithm | {"group_size": 3}, **STALE),
    )
    assert read_lines(tmp_path / "run/metrics.jsonl")[-1]["micro_batches"] > 3
    check_change_in_weights(tiny, tmp_path / "run", tolerance=1e-4)


def test_stale_trees_of_a_model_with_experts_give_the_same_step_in_any_layout(tmp_path):
    model = save_model(tmp_path / "model", "qwen3_moe")
    trainer = SGD | GENTLE | {"steps": 2, "prompts_per_step": 2, "micro_batch_tokens": 4096}
    sections = {"algorithm": {"name": "ppo", "group_size": 2}, "critic": {"learning_rate": 0.01}}
    run = write_agent(tmp_path, model, BRANCHING, trainer=trainer, **sections, **STALE)
    troupe("train", run)
    split = {
        "trainer.ranks": 4,
        "trainer.expert_parallel": 4,
        "trainer.context_parallel": 2,
        "trainer.micro_batch_tokens": 100,
    }
    split |= {"rollout.tensor_parallel": 2, "rollout.update_in_place": True, "run.dir": str(tmp_path / "split")}
    troupe("launch", run, *sets(split))
    check_change(flat(load_model(model)), *(load_model(tmp_path / name / "final") for name in ("run", "split")))
    assert read_lines(tmp_path / "split/metrics.jsonl")[1]["routing_mismatch"] > 0


def test_a_critic_and_a_teacher_give_the_same_step_for_a_split_tree(tmp_path, tiny):
    teacher = save_model(tmp_path / "teacher", num_hidden_layers=1)
    algorithm = {"name": "ppo", "group_size": 2, "gamma": 0.9, "lambda": 0.8, "kl_coef": 0.1, "kl_in": "reward"}
    sections = {"algorithm": algorithm, "teacher": {"path": str(teacher)}, "critic": {"learning_rate": 0.1}}
    trainer = SGD | {"steps": 2, "prompts_per_step": 2, "learning_rate": 0.05}
    run = write_agent(tmp_path, tiny, BRANCHING, trainer=trainer, **sections, **STALE)
    for tokens in (100, 4096):
        troupe("train", run, *sets({"trainer.micro_batch_tokens": tokens, "run.dir": str(tmp_path / str(tokens))}))
    check_change(flat(load_model(tiny)), *(load_model(tmp_path / name / "final") for name in ("100", "4096")))


def test_a_retried_or_abandoned_request_is_trained_once_or_never(tmp_path, tiny):
    source = """
        import json, socket

        def run(row, base_url, api_key):
            client, asked = Client(base_url, api_key), [user("row")]
            body = json.dumps({"messages": [user("gone")], "max_tokens": 300, "ignore_eos": True}).encode()
            with socket.create_connection(("127.0.0.1", int(client.url.rpartition(":")[2]))) as early:
                head = f"POST /v1/chat/completions HTTP/1.1\\r\\nx-api-key: {api_key}\\r\\nContent-Length: {len(body)}"
                # The request is held back until the socket closes, so that no reply can come first.
                early.sendall(head.encode() + b"\\r\\n\\r\\n" + body, socket.MSG_MORE)
            for tries in ("0", "1", "0"):
                client.say(asked, max_tokens=9, ignore_eos=True, headers={"x-stainless-retry-count": tries})
            first, retried, repeated = client.told
            assert first == retried != repeated
            return sum(first["completion_ids"] + repeated["completion_ids"])
    """
    troupe("train", write_agent(tmp_path, tiny, source, rollout={"max_new_tokens": 320}))
    for sample in samples_of(tmp_path):
        trained = [token for token, own in zip(sample["completion_ids"], sample["loss_mask"], strict=True) if own]
        assert len(trained) == 18 and sum(trained) == sample["reward"]


def test_a_client_with_a_short_timeout_outlasts_a_sampler_that_stands_still(tmp_path, tiny, clients_python):
    source = """
        import json, os, signal, threading
        from openai import OpenAI

        def run(row, base_url, api_key):
            events = map(json.loads, open(f"{FOLDER}/run/events.jsonl").readlines()[:-1])
            sampler = next(event["pid"] for event in events if event["role"] == "rollout")
            client, asked = OpenAI(base_url=base_url, api_key=api_key), {"model": "any", "max_tokens": 7}
            for retries, timeout in ((0, 3), (20, 1)):
                os.kill(sampler, signal.SIGSTOP)
                threading.Timer(timeout + 2, os.kill, (sampler, signal.SIGCONT)).start()
                reply = client.with_options(max_retries=retries, timeout=timeout).chat.completions.create(
                    messages=[user(str(retries))], stream=not retries, extra_body={"ignore_eos": True}, **asked
                )
                assert (reply if retries else list(reply)[-1]).choices[0].finish_reason == "length"
            return 1
    """
    sizes = {"trainer": {"steps": 1, "prompts_per_step": 1}, "algorithm": {"group_size": 2}}
    troupe("launch", write_agent(tmp_path, tiny, source, agent={"interpreter": str(clients_python)}, **sizes))
    assert [(one["reward"], sum(one["loss_mask"])) for one in samples_of(tmp_path)] == [(1, 14)] * 2


def test_a_reward_gets_the_last_reply_to_a_text_and_not_the_opening_of_its_episode(tmp_path, tiny):
    source = """
        import random

        def run(base_url, api_key):
            body = {"prompt": str(random.random()) * 9, "max_tokens": 5, "ignore_eos": True}
            Client(base_url, api_key).post("/v1/completions", body)

        def reward(completions, completion_ids, **_):
            return [len(ids) + (one[-1]["role"] == "assistant") for one, ids in zip(completions, completion_ids)]
    """
    reward = {"type": "python", "pattern": None, "path": "agent.py", "function": "reward", "interpreter": REWARD_PYTHON}
    troupe("train", write_agent(tmp_path, tiny, source, reward=reward))
    assert {one["reward"] for one in samples_of(tmp_path)} == {6}


def test_an_episode_keeps_to_its_limits(tmp_path, tiny):
    source = """
        def run(row, base_url, api_key):
            client = Client(base_url, api_key)
            send = lambda body: client.send("/v1/chat/completions", {"messages": [user("?")]} | body)
            refusal = lambda **body: send(body)[1].get("error")
            assert refusal(messages=[user("long" * 100)])["code"] == "context_length_exceeded"
            assert refusal(n=5)["code"] == "too_many_branches"
            client.complete([user("?")], n=3, max_tokens=25, ignore_eos=True)
            assert [len(call["completion_ids"]) for call in client.told] == [25, 25, 10]
            assert client.complete([user("?")])["choices"][0]["finish_reason"] == "length"
            while not (error := refusal()):
                pass
            return "rollout.max_new_tokens" in error["message"]
    """
    troupe("train", write_agent(tmp_path, tiny, source, agent={"max_branches": 4}, algorithm={"group_size": 2}))
    assert {(one["reward"], one["stop"], sum(one["loss_mask"])) for one in samples_of(tmp_path)} == {(1, "length", 60)}


def test_episodes_go_on_through_lost_samplers_and_agents_and_repeat(tmp_path, tiny):
    sections = {"trainer": {"steps": 14}, "run": {"deterministic": True}, "checkpoint": {"every_steps": 3}}
    sections |= {"data": {"validation": "train.jsonl"}, "validation": {"every_steps": 5}}
    run = write_agent(tmp_path, tiny, TWO_TURNS, **sections)
    troupe("train", run, *sets({"run.dir": str(tmp_path / "calm")}))
    with Job("launch", run, *sets({"rollout.workers": 2})) as job:
        for role, rank in [("rollout", 0), ("agent", 0), ("rollout", 1), ("trainer", 0)]:
            job.train(1)
            os.kill(job.pid(role, rank), signal.SIGKILL)
        assert job.wait() == 0
    assert not job.events("error") and not job.events("retry") and check_each_prompt_once(job.folder) == 56
    assert len({(tmp_path / name / "final/model.safetensors").read_bytes() for name in ("calm", "run")}) == 1
    assert (
        len(
            {
                str([line["reward_mean"] for line in read_lines(tmp_path / name / "validation.jsonl")])
                for name in ("calm", "run")
            }
        )
        == 1
    )


@pytest.mark.parametrize("settings", [{"sync.max_staleness": 1}, {"cluster.colocate": True, "algorithm.name": "dapo"}])
def test_a_run_keeps_its_staleness_bound_and_resumes(tmp_path, tiny, settings):
    run = write_agent(tmp_path, tiny, TWO_TURNS, trainer=ENDLESS, algorithm={"group_size": 2})
    with Job("train", run, *sets(settings)) as job:
        job.train(4)
        agent = job.pid("agent", 0)
        job.process.terminate()
        assert job.wait() == 128 + signal.SIGTERM
    assert not is_running(agent)
    troupe("train", run, *sets(settings | {"trainer.steps": job.steps() + 3}))
    lines = read_lines(job.folder / "metrics.jsonl")
    assert max(line["staleness_max"] for line in lines) <= settings.get("sync.max_staleness", 0)
    assert any(line["filtered_groups"] for line in lines) == ("algorithm.name" in settings)
    (tmp_path / "agent.py").write_text((tmp_path / "agent.py").read_text() + "\nCHANGED = True")
    assert "agent.py" in troupe("train", run, *sets(settings), status=2).stderr


def test_a_program_is_an_agent_and_its_key_is_a_secret_that_ends(tmp_path, tiny):
    source = """
        import json, os, subprocess, sys
        row, client = json.load(sys.stdin), Client()
        assert os.environ["ANTHROPIC_API_KEY"] == client.key and os.environ["ANTHROPIC_BASE_URL"] == client.url
        assert client.key not in subprocess.run(["ps", "-eww", "-o", "args"], capture_output=True, text=True).stdout
        if os.path.exists(f"{FOLDER}/key"):
            assert Client(None, open(f"{FOLDER}/key").read()).send("/v1/models")[0] == 401
        open(f"{FOLDER}/key", "w").write(client.key)
        open(f"{FOLDER}/children", "a").write(f"{subprocess.Popen(['sleep', '600'], start_new_session=True).pid} ")
        client.say([user(f"my key is {client.key}")], max_tokens=3)
        print("my key is", client.key, file=sys.stderr)
        print("done", json.dumps({"score": 0.25}) if row["number"] % 2 else "no score", sep="\\n", end="")
    """
    agent = {"path": None, "command": [REWARD_PYTHON, "agent.py"], "workers": 1}
    reward = {"type": "regex", "pattern": "(?s).*"}
    run = write_agent(tmp_path, tiny, source, ROWS[:4], agent, algorithm={"group_size": 2}, reward=reward)
    assert "what the agent gives, and" in troupe("check", run).stdout
    printed = troupe("train", run).stderr
    assert {(sample["row"] % 2, sample["reward"]) for sample in samples_of(tmp_path)} == {(1, 0.25), (0, 1)}
    logs = printed + "".join(path.read_text(errors="replace") for path in (tmp_path / "run").glob("*.*"))
    assert "my key is sk-troupe-..." in printed and (tmp_path / "key").read_text()[-20:] not in logs
    wait_until(lambda: not any(map(is_running, (tmp_path / "children").read_text().split())))


@pytest.mark.parametrize("kind", ["def run(row, base_url, api_key)", "async def run(row)", "command"])
def test_an_agent_that_hangs_crashes_or_throws_costs_only_its_own_episodes(tmp_path, tiny, kind):
    source = f"""
        import json, os, signal, sys, time

        {"def run(row)" if kind == "command" else kind}:
            Client({"base_url, api_key" if "api_key" in kind else ""}).say([user("?")], max_tokens=3)
            if row["number"] == 0:
                time.sleep(600)
            if row["number"] == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            return 1 / (row["number"] - 2)

        if __name__ == "__main__":
            print(run(json.load(sys.stdin)))
    """
    agent = {"timeout_seconds": 3, "timeout_score": -1, "retries": 1, "workers": 4}
    agent |= {"path": None, "command": [REWARD_PYTHON, "agent.py"]} if kind == "command" else {}
    printed = troupe("train", write_agent(tmp_path, tiny, source, ROWS[:4], agent, algorithm={"group_size": 2})).stderr
    outcomes = {(one["row"], one["reward"], one["agent/errors"], one["agent/timeouts"]) for one in samples_of(tmp_path)}
    assert outcomes == {(0, -1, 0, 1), (1, None, 1, 0), (2, None, 1, 0), (3, 1, 0, 0)}
    assert "an episode is left out" in printed
    assert any("ZeroDivisionError" in event["detail"] for event in events_of(tmp_path / "run", "error"))


def test_mistakes_in_an_agent_are_named(tmp_path, tiny):
    run = write_agent(tmp_path, tiny, TWO_TURNS)
    for settings, message in [
        ({"agent.function": "play"}, "has no play. It has:"),
        ({"agent.kwargs": {"more": 1}}, "unexpected keyword argument 'more'"),
        ({"agent.command": ["true"]}, "set only one of"),
        ({"algorithm.name": "sft"}, "no use for an agent"),
        ({"gateway.host": "0.0.0.0"}, "Give a certificate"),
        ({"tools.path": str(tmp_path / "agent.py"), "tools.functions": "user"}, "an agent runs its own tools"),
    ]:
        assert message in troupe("check", run, *sets(settings), status=2).stderr
    call = "Client(base_url, api_key).say([user('?')], max_tokens=1)"
    for body, message in [
        ("row['missing']", "before its first call"),
        (f"{call}; row['missing']", "KeyError: 'missing'"),
        (call, "it gave no score"),
        (f"{call}; return 'high'", "Return a number or None"),
        ("return 1", "it made no call"),
    ]:
        run = write_agent(tmp_path, tiny, f"def run(row, base_url, api_key): {body}", agent={"retries": 1})
        assert message in troupe("train", run, *sets({"run.dir": str(tmp_path / message)}), status=1).stderr


def test_eval_plays_the_held_out_rows_and_writes_their_episodes(tmp_path, tiny):
    run = write_agent(tmp_path, tiny, TWO_TURNS, data={"validation": "train.jsonl"}, validation={"samples": 2})
    figures = json.loads(troupe("eval", run, "--out", tmp_path / "episodes.jsonl").stdout)
    episodes = read_lines(tmp_path / "episodes.jsonl")
    assert len(episodes) == 20 and figures["reward_mean"] == pytest.approx(sum(one["reward"] for one in episodes) / 20)
    assert all(len(one["turns"]) == 2 and one["turns"][0]["text"] for one in episodes) and figures["episode/turns"] == 2
    assert "exists already" in troupe("eval", run, "--out", tmp_path / "episodes.jsonl", status=2).stderr


def test_real_clients_are_trained_without_a_branch(tmp_path, clients_python):
    model = save_caller(tmp_path / "model", [hermes("add", a=2, b=3)], BRIEF)
    agent = {"path": str(Path(__file__).with_name("real_clients.py")), "interpreter": clients_python, "workers": 1}
    rows = [{"client": name} for name in ("openai", "anthropic", "litellm", "agents")]
    sections = {"trainer": SGD | {"steps": 1, "learning_rate": 0.1}, "algorithm": {"group_size": 4}}
    printed = troupe("train", write_agent(tmp_path, model, "", rows, agent, **sections)).stderr
    assert "the chat template does not show" in printed and "left out" not in printed
    samples = samples_of(tmp_path)
    assert {sample["row"] for sample in samples if sample["episode/turns"] > 1} == {0, 1, 2, 3}
    assert {sample["episode/branches"] for sample in samples} == {1}
    check_change_in_weights(model, tmp_path / "run")
