"""The live view, TensorBoard's files, the trace, and Weights & Biases."""

import contextlib
import itertools
import json
import os
import pty
import re
import struct
import subprocess
import sys

import pytest
from jobs import ENDLESS, Job, events_of
from support import ROOT, TROUPE, read_lines, sets, troupe, write_run
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from wandb.proto.wandb_internal_pb2 import Record


def on_a_terminal(folder, **variables):
    ours, theirs = pty.openpty()
    command = [TROUPE, "train", ROOT / "examples/offline.json", *sets({"run.dir": str(folder), "trainer.steps": 600})]
    variables = os.environ | {"TERM": "xterm", "NO_COLOR": "", "LC_ALL": "C.UTF-8"} | variables
    with subprocess.Popen(command, stderr=theirs, stdout=subprocess.DEVNULL, env=variables) as job:
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError), open(ours, "rb", buffering=0) as terminal:
            while chunk := terminal.read(4096):
                shown += chunk
    assert job.returncode == 0
    return shown.decode()


def test_a_terminal_gets_a_live_view(tmp_path):
    shown = on_a_terminal(tmp_path)
    for pattern in (r"\d+/600", r"\d:\d\d left", "▁.*█", r"\d+ tokens/s, staleness \d", r"trainer \d+%", "\x1b\\[1m"):
        assert re.search(pattern, shown), pattern
    lasting = shown.count("\n") - 2 * shown.count("\x1b[2A")
    assert 10 < lasting < 40


def test_no_color_and_an_ascii_locale_are_respected(tmp_path):
    shown = on_a_terminal(tmp_path, NO_COLOR="1", LC_ALL="C")
    assert "tokens/s" in shown and shown.isascii()
    assert not re.search("\x1b\\[[0-9;]*m", shown)


def test_a_pipe_gets_plain_lines_and_the_warnings(tmp_path, tiny):
    run = write_run(tmp_path, tiny, reward={"pattern": "never to be seen"}, rollout={"max_new_tokens": 2})
    shown = troupe("train", run).stderr
    assert "\x1b" not in shown and "\r" not in shown
    assert re.findall(r"^step (\d)/3", shown, re.MULTILINE) == ["1", "2", "3"]
    warnings = [event["detail"] for event in events_of(tmp_path / "run", "warning")]
    assert len(warnings) == 2 and "cut off at 2 tokens" in warnings[0] and "100% of the groups" in warnings[1]
    page = (tmp_path / "run/report.html").read_text()
    assert all(f"warning: {warning}" in shown and warning in page for warning in warnings)


@pytest.fixture(scope="module")
def resumed(tmp_path_factory, tiny):
    """The folder of a launched job that was killed past its checkpoint, and then finished."""
    folder = tmp_path_factory.mktemp("resumed")
    sections = {"data": {"validation": "train.jsonl"}, "checkpoint": {"every_steps": 4}, "rollout": {"workers": 2}}
    run = write_run(folder, tiny, trainer=ENDLESS, **sections)
    with Job("launch", run) as job:
        job.wait_for(lambda: 0 < job.saved_step() < job.steps())
    troupe("launch", run, "--set", f"trainer.steps={job.steps() + 10}")
    return folder / "run"


def test_tensorboard_reads_each_step_once(resumed):
    board = EventAccumulator(str(resumed / "tensorboard")).Reload()
    for log, tag in (("metrics", "reward_mean"), ("metrics", "grad_norm"), ("validation", "validation/reward_mean")):
        lines, points = read_lines(resumed / f"{log}.jsonl"), board.Scalars(tag)
        assert [point.step for point in points] == [line["step"] for line in lines]
        assert [point.value for point in points] == pytest.approx([line[tag.split("/")[-1]] for line in lines])


def spans_of(folder):
    events = json.loads((folder / "trace.json").read_text())
    tracks = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    return {name: [one for one in events if one["ph"] == "X" and one["tid"] == tid] for tid, name in tracks.items()}


def overlap(first, second):
    pairs = itertools.product(first, second)
    return sum(max(0, min(a["ts"] + a["dur"], b["ts"] + b["dur"]) - max(a["ts"], b["ts"])) for a, b in pairs)


def test_the_trace_has_a_track_per_actor_and_shows_the_overlap(resumed):
    spans = spans_of(resumed)
    names = {track: {span["name"] for span in own} for track, own in spans.items()}
    assert names["trainer 0"] >= {"train", "update", "publish", "save"}
    assert names["rollout 0"] == names["rollout 1"] == {"sample"}
    assert names["rollout 1 engine"] == {"receive"} and names["reward 0"] == {"score"}
    for track, own in spans.items():
        assert all(a["ts"] + a["dur"] <= b["ts"] + 1 for a, b in itertools.pairwise(own)), track
    assert overlap(spans["trainer 0"], spans["rollout 0"] + spans["rollout 1"]) > 0


def test_the_trace_of_a_colocated_run_shows_the_turns(tmp_path, tiny):
    offload = {"offload": ["parameters"]}
    troupe("train", write_run(tmp_path, tiny, cluster={"colocate": True}, trainer=offload, rollout=offload))
    spans = spans_of(tmp_path / "run")
    for track in ("trainer 0", "rollout 0"):
        assert {span["name"] for span in spans[track]} >= {"offload", "onload"}
    training = [span for span in spans["trainer 0"] if span["name"] == "train"]
    sampling = [span for span in spans["rollout 0"] if span["name"] == "sample"]
    assert training and sampling and overlap(training, sampling) == 0


def wandb_records(path):
    """After a header, the file is a LevelDB log: blocks of 32 KiB, in which a record may come in pieces."""
    data, at, record = path.read_bytes(), 7, b""
    while at < len(data):
        size, kind = struct.unpack_from("<HB", data, at + 4)
        record, at = record + data[at + 7 : at + 7 + size], at + 7 + size
        if -at % 32768 < 7:
            at += -at % 32768
        if kind in (1, 4):
            yield Record.FromString(record)
            record = b""


def test_wandb_gets_every_step_of_a_run_that_it_follows(tmp_path, tiny):
    variables = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path)}
    command = [sys.executable, ROOT / "scripts/troupe-wandb.py", tmp_path / "run"]
    with Job("train", write_run(tmp_path, tiny, trainer=ENDLESS)) as job:
        job.train(2)
        with subprocess.Popen(command, cwd=tmp_path, env=os.environ | variables) as script:
            job.wait_for(lambda: list(tmp_path.glob("wandb/offline-*/*.wandb")) or script.poll() is not None)
            job.train(20)
            job.process.terminate()
    assert script.returncode == 0
    sent = {}
    for record in wandb_records(next(tmp_path.glob("wandb/offline-*/*.wandb"))):
        row = {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        sent |= {row["step"]: row["reward_mean"]} if row else {}
    assert sent == {line["step"]: line["reward_mean"] for line in read_lines(tmp_path / "run/metrics.jsonl")}
