"""Jobs of several processes: what they learn, how their weights travel, and who may join."""

import json
import os
import shutil
import signal
import socket
import sys
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
import torch
from jobs import ENDLESS, Job, events_of, listeners, slurm, stand_in_for_ssh, wait_until
from reference import check_change_in_weights
from safetensors.torch import load_file
from support import ROOT, load_model, read_lines, save_model, troupe, write_run

SGD = {"optimizer": "sgd", "learning_rate": 0.5, "max_grad_norm": 0}


@pytest.mark.parametrize(("transports", "named", "ranks"), [("sm,self,tcp", "/memory", 2), ("tcp", "tcp/lo", 3)])
def test_a_launched_job_takes_the_steps_that_transformers_takes(tmp_path, tiny, transports, named, ranks):
    trainer = SGD | {"steps": 6, "ranks": ranks, "micro_batch_tokens": 150, "gradient_bucket_mib": 0.02}
    run = write_run(tmp_path, tiny, trainer=trainer, rollout={"workers": 3}, sync={"bucket_mib": 0.02})
    result = troupe("launch", run, env=os.environ | {"UCX_TLS": transports})
    check_change_in_weights(tiny, tmp_path / "run")
    assert len({event["pid"] for event in events_of(tmp_path / "run", "start")}) == 1 + ranks + 3
    links = [event["detail"] for event in events_of(tmp_path / "run", "link")]
    assert all(named in link for link in links)
    assert {link.split()[0] for link in links} == {"weights", "gradients"}
    assert "[trainer 0] link: gradients with trainer 1 over" in result.stderr
    assert not events_of(tmp_path / "run", "output")


def test_a_cluster_section_changes_nothing_that_is_learned(tmp_path):
    example = [ROOT / "examples/offline.json", "--set", "trainer.steps=15", "--set", "sync.max_staleness=0"]
    troupe("train", *example, "--set", f"run.dir={tmp_path}/one")
    # A shell takes this name apart unless it is quoted.
    run = tmp_path / "it's a $run; `x`.json"
    run.write_text((ROOT / "examples/offline.json").read_text().replace("tiny-model", f"{ROOT}/examples/tiny-model"))
    cluster = {"hosts": ["127.0.0.2", "me@127.0.0.3"], "ssh": stand_in_for_ssh(tmp_path, 'echo "hello \033[2J$1"')}
    settings = [f"cluster={json.dumps(cluster)}", "trainer.ranks=2", "rollout.workers=2", f"run.dir={tmp_path}/many"]
    result = troupe("launch", run, *example[1:], *(word for setting in settings for word in ("--set", setting)))
    assert "[rollout 1 on me@127.0.0.3] hello" in result.stderr
    assert "\033" not in result.stderr
    one, many = (read_lines(tmp_path / name / "metrics.jsonl") for name in ("one", "many"))
    assert [line["reward_mean"] for line in many] == pytest.approx([line["reward_mean"] for line in one], abs=0.02)
    assert many[-1]["reward_mean"] > many[0]["reward_mean"] + 0.3


def test_a_checkpoint_of_two_ranks_resumes_on_one_or_three(tmp_path, tiny):
    def tensors_after(*legs):
        folder = tmp_path / "_".join(f"{command}{ranks}" for command, ranks in legs)
        folder.mkdir()
        trainer = {"learning_rate": 1e-3, "adam_epsilon": 1e-4}
        run = write_run(folder, tiny, trainer=trainer, sync={"max_staleness": 0})
        for leg, (command, ranks) in enumerate(legs, 1):
            troupe(command, run, "--set", f"trainer.ranks={ranks}", "--set", f"trainer.steps={4 * leg // len(legs)}")
        saved = folder / "run/checkpoints/step_4"
        return load_file(saved / "model/model.safetensors") | load_file(saved / "optimizer.safetensors")

    expected = tensors_after(("train", 1))
    for second in [("train", 1), ("launch", 3)]:
        torch.testing.assert_close(tensors_after(("launch", 2), second), expected, rtol=1e-3, atol=1e-5)


def test_the_source_sends_two_copies_to_eight_receivers(tmp_path, tiny):
    sync = {"max_staleness": 0, "bucket_mib": 0.02}
    run = write_run(tmp_path, tiny, trainer={"steps": 4, "prompts_per_step": 8}, rollout={"workers": 8}, sync=sync)
    troupe("launch", run)
    for version in (1, 2, 3):
        pulls = events_of(tmp_path / "run", "pulled", role="rollout", version=version)
        assert len(pulls) == 8
        sent = events_of(tmp_path / "run", "served", role="trainer", version=version)
        to_samplers = sum(event["bytes"] for event in sent if event["detail"].startswith("to rollout"))
        assert to_samplers == 2 * pulls[0]["bytes"]
    assert all(line["logprob_gap_max"] < 1e-4 for line in read_lines(tmp_path / "run/metrics.jsonl"))


def test_weights_travel_in_the_samplers_dtype(tmp_path):
    model = save_model(tmp_path / "model", "gpt2")
    run = write_run(
        tmp_path, model, trainer=SGD, rollout={"workers": 3, "dtype": "bfloat16"}, sync={"max_staleness": 0}
    )
    troupe("launch", run)
    count = sum(parameter.numel() for parameter in load_model(model).parameters())
    assert {event["bytes"] for event in events_of(tmp_path / "run", "pulled", role="rollout")} == {2 * count}
    # The trainer keeps its own precision.
    check_change_in_weights(model, tmp_path / "run", tmp_path / "run/checkpoints/step_3/model")
    kept = load_file(tmp_path / "run/checkpoints/step_3/model/model.safetensors")
    torch.testing.assert_close(load_file(tmp_path / "run/final/model.safetensors"), kept, rtol=0, atol=0)
    assert json.loads((tmp_path / "run/final/config.json").read_text())["dtype"] == "float32"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_rollout_worker_joins_a_running_job_and_leaves_it(tmp_path, tiny, number):
    # With no further sync in sight, the joiner's version is one that a peer has whole.
    sync = {"every_steps": 200, "max_staleness": 199, "bucket_mib": 0.02}
    run = write_run(tmp_path, tiny, trainer=ENDLESS | {"prompts_per_step": 2}, rollout={"max_new_tokens": 4}, sync=sync)
    with Job("launch", run) as job:
        job.train(201)
        with Job("worker", run) as joiner:
            job.wait_for(lambda: job.events("first_token", rank=1))
            joiner.process.send_signal(number)
            assert joiner.wait() == (130 if number == signal.SIGINT else -9)
        job.wait_for(lambda: job.events("left", rank=1))
        job.train(201)
        job.process.terminate()
        assert job.wait() == 143
    first = job.events("pulled", role="rollout", rank=1)[0]
    assert first["detail"] == "from rollout 0"
    assert first["version"] >= 200
    trained = Counter((row["epoch"], row["row"]) for row in read_lines(tmp_path / "run/rollouts.jsonl"))
    assert set(trained.values()) == {8}
    assert len(trained) == 2 * job.saved_step()


def test_one_host_listens_on_loopback_and_keeps_its_secret(tmp_path, tiny):
    run = write_run(tmp_path, tiny, trainer=ENDLESS | {"ranks": 2})
    # Empty counts as unset, so this is the default that users get.
    with Job("launch", run, UCX_NET_DEVICES="") as job:
        job.train(2)
        pids = [job.process.pid, *job.workers()]
        assert {address for address, _ in listeners(job)} == {"0100007F"}
        posted = job.folder / "invitation.json"
        assert posted.stat().st_mode & 0o077 == 0
        invitation = json.loads(posted.read_text())
        shown = [Path(f"/proc/{pid}/{name}").read_bytes() for pid in pids for name in ("cmdline", "environ")]

        forged = tmp_path / "forged.json"
        forged.write_text(json.dumps(invitation | {"secret": "0" * 64}))
        assert "does not share this secret" in troupe("worker", run, "--invitation", forged, status=1).stderr
        with socket.create_connection(("127.0.0.1", invitation["port"]), timeout=60) as stranger:
            stranger.sendall(b"GET / HTTP/1.0\r\n\r\n")
            # At most a TLS alert comes back, and none of CAF's greeting.
            with suppress(ConnectionResetError):
                assert len(stranger.recv(1000)) <= 7
        job.train(2)
        job.process.terminate()
        assert job.wait() == 143
    assert len(job.workers()) == 3
    shown += [job.log.read_bytes(), *(path.read_bytes() for path in job.folder.rglob("*") if path.is_file())]
    assert not any(invitation["secret"].encode() in text for text in shown)


def test_two_jobs_start_together(tmp_path, tiny):
    runs = []
    for seed in range(2):
        (tmp_path / str(seed)).mkdir()
        runs.append(write_run(tmp_path / str(seed), tiny, trainer=SGD | {"ranks": 2}, run={"seed": seed}))
    with Job("launch", runs[0]) as first, Job("launch", runs[1]) as second:
        assert first.wait() == second.wait() == 0
    assert len(set(first.workers() + second.workers())) == 6
    for job in (first, second):
        check_change_in_weights(tiny, job.folder)


def open_mpi(task, count, job=7):
    return {"OMPI_COMM_WORLD_RANK": str(task), "OMPI_COMM_WORLD_SIZE": str(count), "PMIX_NAMESPACE": str(job)}


@pytest.mark.parametrize(("variables", "count"), [(slurm, 3), (open_mpi, 4)])
def test_a_schedulers_tasks_find_each_other_and_no_other_job(tmp_path, tiny, variables, count):
    run = write_run(tmp_path, tiny, trainer=SGD | {"ranks": 2})
    with ExitStack() as stack:
        other = stack.enter_context(Job("worker", run, "--set", "cluster.join_seconds=4", **variables(1, count, job=8)))
        first = stack.enter_context(Job("worker", run, **variables(0, count)))
        wait_until((first.folder / "invitation.json").exists)
        assert other.wait() == 1
        assert "task 0 has not written" in other.last_line()
        tasks = [first] + [stack.enter_context(Job("worker", run, **variables(i, count))) for i in range(1, count)]
        assert [task.wait() for task in tasks] == [0] * count
    assert first.pid("rollout", 0) not in [task.process.pid for task in tasks]
    check_change_in_weights(tiny, first.folder)


def test_tasks_wait_for_as_long_as_task_0_prepares_a_resume(tmp_path, tiny):
    gate = tmp_path / "closed"
    source = f"import os, time\nwhile os.path.exists({str(gate)!r}):\n    time.sleep(0.1)\n"
    (tmp_path / "tools.py").write_text(source + 'def one() -> int:\n    """Gives 1."""\n    return 1\n')
    tools = {"path": "tools.py", "functions": ["one"], "interpreter": sys.executable}
    model = shutil.copytree(tiny, tmp_path / "model")
    (model / "chat_template.jinja").write_text("{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}")
    run = write_run(tmp_path, model, [{"prompt": [{"role": "user", "content": "hi"}]}] * 4, tools=tools)
    troupe("train", run, "--set", "trainer.steps=1")
    gate.touch()
    with Job("worker", run, **slurm(0, 2)) as first:
        first.wait_for((first.folder / "preparing.txt").exists)
        with Job("worker", run, "--set", "cluster.join_seconds=3", **slurm(1, 2)) as second:
            with Job("worker", run, "--set", "cluster.join_seconds=5", **slurm(1, 2, job=8)) as other:
                assert other.wait() == 1
            gate.unlink()
            assert (first.wait(), second.wait()) == (0, 0)
    assert first.steps() == 3
    assert not (first.folder / "preparing.txt").exists()


def test_a_signal_to_one_task_saves_the_job(tmp_path, tiny):
    run = write_run(tmp_path, tiny, trainer=ENDLESS)
    with Job("worker", run, **slurm(0, 2)) as first, Job("worker", run, **slurm(1, 2)) as second:
        first.train(3)
        second.process.terminate()
        assert (first.wait(), second.wait()) == (143, 0)
    assert first.saved_step() == first.steps()


@pytest.mark.parametrize("command", ["check", "train", "launch"])
def test_gpus_that_stay_unused_are_named(tmp_path, tiny, command):
    run = write_run(tmp_path, tiny)
    result = troupe(command, run, "--set", "model.device=cpu", env=os.environ | {"CUDA_VISIBLE_DEVICES": "0,1"})
    assert (result.stdout + result.stderr).count("has 2 GPUs, which this run leaves unused") == 1


def test_an_ssh_that_echoes_its_input_does_not_show_the_secret(tmp_path, tiny):
    ssh = stand_in_for_ssh(tmp_path, 'set -- "$1" "tee /dev/stderr | $2"')
    result = troupe("launch", write_run(tmp_path, tiny, cluster={"hosts": ["127.0.0.2"], "ssh": ssh}))
    assert '"secret' not in result.stderr + (tmp_path / "run/events.jsonl").read_text().replace("\\", "")


@pytest.mark.parametrize("transports", ["posix,self", "sysv,self", "tcp"])
def test_checkpoints_in_mid_run_leave_nothing_mapped(tmp_path, tiny, transports):
    sections = {"trainer": ENDLESS, "checkpoint": {"every_steps": 20}, "sync": {"bucket_mib": 0.01}}
    with Job("launch", write_run(tmp_path, tiny, **sections), UCX_TLS=transports) as job:

        def shared_mappings():
            lines = Path(f"/proc/{job.process.pid}/maps").read_text().splitlines()
            return sum(line.split()[1] == "rw-s" for line in lines)

        job.wait_for(lambda: len(job.events("checkpoint")) >= 3)
        # A checkpoint has some 70 buckets.
        job.wait_for(lambda: shared_mappings() < 30)
    assert not job.events("output")
