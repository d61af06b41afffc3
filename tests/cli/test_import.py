"""troupe import: what it makes of verl's and TRL's jobs, and that it reads a script as bash does."""

import json
import os
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import TROUPE, read_lines, save_classifier, save_model, sets, troupe, write_lines

LAUNCH = "python3 -m verl.trainer.main_ppo"
SCRIPT = f"""#!/usr/bin/env bash
set -xeuo pipefail
DEVICE=${{DEVICE:-$(python3 -c 'import torch_npu' 2>/dev/null && echo npu || echo gpu)}}
length=$((4 * 4))
case "$DEVICE" in
  npu) exit 1 ;;
  gpu | cpu) EXTRA=(actor_rollout_ref.rollout.top_k=-1) ;;
esac
touch ran $(touch ran)
cat > ran << END
it's no command
END
{LAUNCH} \\
  algorithm.adv_estimator=grpo \\
  data.train_files="['$PWD/rows.jsonl']" data.val_files=rows.jsonl \\
  data.train_batch_size=4 data.max_response_length=$length \\
  actor_rollout_ref.model.path="${{MODEL:?name a model}}" \\
  actor_rollout_ref.model.lora_rank=2 actor_rollout_ref.model.target_modules=all-linear \\
  actor_rollout_ref.actor.ppo_mini_batch_size=2 actor_rollout_ref.actor.ppo_epochs=2 \\
  actor_rollout_ref.actor.optim.lr=1e-3 actor_rollout_ref.actor.optim.lr_warmup_steps_ratio=0.5 \\
  actor_rollout_ref.rollout.n=4 actor_rollout_ref.rollout.name=vllm \\
  trainer.n_gpus_per_node=1 trainer.test_freq=1 trainer.experiment_name=run_$(date +%s) \\
  "${{EXTRA[@]}}" "$@" 2>&1 | tee log
"""
ROWS = [
    {"prompt": [{"role": "user", "content": f"{i} + 1"}], "data_source": source, "answer": str(i + 1)}
    for i, source in enumerate(["openai/gsm8k", "math_dapo"] * 4)
]


def without_comments(text):
    return json.loads(re.sub(r"(?m)^//.*", "", text))


def imported(*arguments, **options):
    """Returns the run file's keys by their dotted names, and the account's sections by their headings."""
    result = troupe("import", *arguments, **options)
    file = without_comments(result.stdout)
    keys = {f"{section}.{key}": value for section in file for key, value in file[section].items()}
    return keys, dict(re.findall(r"(?m)^(\w.*) \(\d+\):\n((?:  .*\n)+)", result.stderr))


def test_a_script_for_verl_becomes_a_run_that_trains(tmp_path, tiny):
    write_lines(tmp_path / "rows.jsonl", ROWS)
    (tmp_path / "job.sh").write_text(SCRIPT)
    options = {"cwd": tmp_path, "env": os.environ | {"MODEL": str(tiny)}}
    _, account = imported("job.sh", "trainer.total_training_steps=2", **options)
    assert 'actor_rollout_ref.model.target_modules="all-linear" -> lora.targets=[]' in account["Carried over"]
    assert "trainer.weight_decay=0.01" in account["Kept from verl's defaults"]
    assert "trainer.experiment_name" in account["Not needed"] and "python3 in line 3" in account["Assumed"]
    assert account["Missing"] == "  actor_rollout_ref.actor.ppo_epochs=2: Troupe trains on each sample once.\n"
    for name in re.findall(r"([a-z_]+\.[\w.]+)=", SCRIPT):
        assert sum(bool(re.search(rf"(?m)^ +{name}\b", part)) for part in account.values()) == 1, name

    troupe("import", "job.sh", "trainer.total_training_steps=2", "--out", "new/run.json", **options)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["job.sh", "new", "rows.jsonl"]
    assert (tmp_path / "new/run.json").read_text().startswith("// actor_rollout_ref.actor.ppo_epochs is missing")
    troupe("train", tmp_path / "new/run.json")
    steps = read_lines(tmp_path / "new/runs/run/metrics.jsonl")
    assert [(step["samples"], step["learning_rate"]) for step in steps] == [(8, 5e-4), *[(8, 1e-3)] * 3]
    held_out = read_lines(tmp_path / "new/runs/run/validation.jsonl")
    assert [(line["step"], line["reward_mean"]) for line in held_out] == [(0, -0.5), (2, -0.5), (4, -0.5)]
    assert "exists" in troupe("import", "job.sh", "--out", "new/run.json", status=2, **options).stderr


@pytest.mark.parametrize(
    ("overrides", "expected", "missing"),
    [
        (
            "",
            {"algorithm.name": "ppo", "algorithm.group_size": 1, "trainer.prompts_per_step": 256, "trainer.ranks": 8}
            | {"sync.every_steps": 4, "sync.max_staleness": 3, "algorithm.decoupled": False, "algorithm.ratio_cap": 3}
            | {"rollout.workers": 4, "rollout.tensor_parallel": 2, "trainer.epochs": 30, "checkpoint.every_steps": 0},
            [],
        ),
        (
            "data.train_batch_size=256 ~.actor.clip_ratio_high=0.28 trainer.save_freq=5",
            {"algorithm.decoupled": True, "algorithm.importance_weight": "none", "algorithm.clip_high": None}
            | {"sync.max_staleness": 0, "checkpoint.every_steps": 5},
            [],
        ),
        (
            "~.actor.optim.lr_warmup_steps=10 trainer.critic_warmup=2 ~.actor.optim.betas=[0.8,0.95]",
            {"trainer.warmup_steps": 40, "critic.warmup_steps": 4, "trainer.adam_beta2": 0.95},
            ["betas"],
        ),
        (
            "~.actor.clip_ratio=0.1 ~.actor.clip_ratio_low=null critic.ppo_mini_batch_size=32 critic.grad_clip=2 "
            "~.actor.optim.clip_grad=2 ~.actor.optim.weight_decay=0.1 algorithm.rollout_correction.rollout_rs=token_k1",
            {"algorithm.clip_low": 0.1, "algorithm.clip_high": 0.2, "algorithm.importance_mask": None},
            ["rollout_rs", "weight_decay", "ppo_mini_batch_size"],
        ),
        (
            "algorithm.adv_estimator=grpo ~.rollout.n=2 trainer.critic_warmup=5 ~.actor.optim.weight_decay=0.1 "
            "+~.model.override_config={model_config:{rope_theta:5,embd_pdrop:0},moe_config:{freeze_moe_router:True}} "
            "+~.rollout.engine_kwargs.vllm={hf_overrides:{rope_theta:6},swap_space:4}",
            {"critic.warmup_steps": None, "model.config_overrides": {"rope_theta": 5}},
            ["freeze_moe_router", "rope_theta", "critic_warmup"],
        ),
        (
            "algorithm.adv_estimator=grpo ~.rollout.n=8 algorithm.norm_adv_by_std_in_grpo=False algorithm.lam=0.9 "
            "~.actor.policy_loss.loss_mode=gspo ~.actor.use_kl_loss=True",
            {"algorithm.advantage": "group_mean", "algorithm.aggregation": "sequence_mean", "algorithm.lambda": None}
            | {"algorithm.ratio_cap": 0, "algorithm.kl_coef": 0.001, "algorithm.kl_estimator": "k3"},
            [],
        ),
        (
            "reward.reward_manager.name=dapo +reward.reward_kwargs={max_resp_len:600,"
            "overlong_buffer_cfg:{enable:True,len:176}}",
            {"algorithm.overlong_tokens": 88, "algorithm.overlong_penalty": 0.5},
            [],
        ),
        (
            "data.train_batch_size=256 +algorithm.rollout_correction={rollout_is:token,rollout_rs:token_k1,"
            "rollout_rs_threshold:0.25_2.0}",
            {"algorithm.importance_weight": "token", "algorithm.mask_low": 0.5, "algorithm.mask_high": 4},
            [],
        ),
        (
            "trainer.nnodes=3 ~.actor.megatron.tensor_model_parallel_size=2 ~.actor.use_dynamic_bsz=True "
            "~.actor.megatron.expert_model_parallel_size=8 ~.actor.megatron.context_parallel_size=2",
            {"trainer.ranks": 24, "trainer.expert_parallel": 4, "trainer.micro_batch_tokens": 32768},
            [],
        ),
        (
            "~.rollout.val_kwargs.temperature=0.6 ~.rollout.val_kwargs.top_p=0.7 ~.rollout.top_k=20 "
            "+data.apply_chat_template_kwargs.enable_thinking=False data.seed=${trainer.nnodes} trainer.nnodes=2",
            {"validation.top_p": 0.7, "validation.top_k": 0, "rollout.top_k": 20, "run.seed": 2}
            | {"model.template_arguments": {"enable_thinking": False}},
            [],
        ),
        (
            "distillation.enabled=True +distillation.teacher_models={a:{key:x,model_path:o/a,num_replicas:1},"
            "b:{key:y,model_path:o/b,num_replicas:2}} +distillation.distillation_loss={loss_mode:k1,"
            "use_policy_gradient:True,use_task_rewards:False}",
            {
                "algorithm.name": "distill",
                "teacher.parts": [
                    {"path": "o/a", "data_source": "x", "workers": 1},
                    {"path": "o/b", "data_source": "y", "workers": 2},
                ],
            },
            ["tensor_model_parallel_size"] * 2,
        ),
        (
            "~.model.lora.rank=8 ~.model.lora.target_modules=[linear_qkv,linear_proj,linear_fc1,linear_fc2] "
            "reward.custom_reward_function.path=pkg://my/reward data.val_files=null data.train_files=hdfs://a/b "
            "+algorithm.filter_groups={enable:True,metric:acc} +defaults=[ppo_trainer,mine] "
            "+algorithm.rollout_correction={rollout_rs:'token_k1,seq_max_k2',rollout_rs_threshold:'1.6,2.5'}",
            {"lora.targets": [], "reward.module": "my.reward", "data.validation": None, "data.train": None},
            ["metric", "rollout_rs", "train_files", "defaults"],
        ),
        (
            "distillation.enabled=True distillation.teacher_models.teacher_model.model_path=o/t algorithm.lam=0.9 "
            "+distillation.distillation_loss={loss_mode:k2,use_task_rewards:False} trainer.critic_warmup=0",
            {"algorithm.name": "distill", "algorithm.lambda": None},
            ["tensor_model_parallel_size"],
        ),
        (
            "model_engine=megatron ~.actor.optim.optimizer=adam ~.model.lora_rank=4 ~.model.lora.rank=8",
            {"trainer.optimizer": "adamw", "lora.rank": 8, "lora.alpha": 32},
            [],
        ),
        ("~.model.lora_rank=4 ~.model.lora.rank=8", {"lora.rank": 4}, []),
        ("~.actor.optim.clip_grad=2 +~.actor.optim.grad_clip=1.0", {"trainer.max_grad_norm": 1}, []),
        ("~.actor.grad_clip=3 ~.actor.optim.clip_grad=1.0", {"trainer.max_grad_norm": 1}, []),
        ("~.actor.optim.clip_grad=2", {"trainer.max_grad_norm": 2}, ["clip_grad"]),
        (
            "algorithm.adv_estimator=remax ~.rollout.n=2 ~.rollout.temperature=0 data.truncation=left trainer.typo=1",
            {"rollout.temperature": None},
            ["temperature", "adv_estimator", "truncation", "typo"],
        ),
    ],
)
def test_values_are_translated_and_verls_defaults_are_kept(overrides, expected, missing):
    keys, account = imported(*f"~.model.path=o/m {overrides}".replace("~.", "actor_rollout_ref.").split())
    assert {key: keys.get(key) for key in expected} == expected
    assert re.findall(r"(?m)^  (?:[\w.]*\.)?(\w+)=", account.get("Missing", "")) == missing


@pytest.mark.parametrize(
    ("overrides", "unread"),
    [
        ("~.actor.grad_clip=2 critic.grad_clip=2", ["grad_clip", "grad_clip"]),
        ("~.actor.grad_clip=1.0 ~.actor.optim.clip_grad=2 critic.optim.grad_clip=2", []),
        ("~.actor.grad_clip=3 ~.actor.optim.clip_grad=2", []),
        ("~.actor.router_replay.mode=R3", ["mode"]),
        ("~.actor.megatron.router_replay.mode=R3 model_engine=megatron", []),
        ("+algorithm.rollout_correction={bypass_mode:True,rollout_rs:token_k3}", []),
        ("~.model.lora.rank=8", ["rank"]),
        ("~.model.lora.rank=8 ~.actor.strategy=megatron", []),
        ("~.model.lora_rank=8 model_engine=megatron", ["lora_rank"]),
        ("+algorithm.rollout_correction={bypass_mode:True,rollout_rs:token_k1}", ["rollout_rs"]),
        ("+algorithm.rollout_correction={bypass_mode:True,rollout_rs:token_k1} trainer.use_v1=False", []),
    ],
)
def test_a_setting_that_verl_ignores_is_listed_as_assumed(overrides, unread):
    _, account = imported(*f"~.model.path=o/m {overrides}".replace("~.", "actor_rollout_ref.").split())
    assert re.findall(r"(\w+) counts here", account.get("Assumed", "")) == unread


@pytest.mark.parametrize(
    ("trainer", "settings", "heading", "words"),
    [
        ("rloo", "steps_per_generation=4", "Missing", "TRL clips their product"),
        ("grpo", "steps_per_generation=4 use_vllm=true", "Missing", "vllm_importance_sampling_mode"),
        ("grpo", "use_vllm=true top_p=0.9", "Missing", "whole vocabulary"),
        ("sft", "", "Assumed", "router_aux_loss_coef"),
    ],
)
def test_where_a_default_of_trl_is_not_kept_the_import_says_so(trainer, settings, heading, words):
    _, account = imported("--trainer", trainer, *f"model_name_or_path=o/m dataset_name=o/d {settings}".split())
    assert words in account[heading]


def test_verls_tools_come_from_their_yaml_and_their_decorator(tmp_path, tiny):
    tool = (
        "class Tool:\n"
        "    def __init__(self, config, tool_schema): assert config['top'] == 3; self.tool_schema = tool_schema\n"
        "    async def create(self, **_): return 'id', None\n"
        "    async def execute(self, *_, **__): return 'found', 0.0, {}\n"
    )
    for module in ("search", "crawl"):
        (tmp_path / f"{module}.py").write_text(tool)
    (tmp_path / "tools.yaml").write_text(
        "tools:\n"
        "  - class_name: search.Tool\n"
        "    config: &shared {type: native, top: 3}\n"
        "    tool_schema: {type: function, function: {name: search, parameters: {type: object}}}\n"
        "  - class_name: crawl.Tool\n"
        "    config: {<<: *shared}\n"
        "    tool_schema: {type: function, function: {name: crawl, parameters: {type: object}}}\n"
    )
    (tmp_path / "plain.py").write_text(
        'function_tool = lambda f: f\n@function_tool\ndef now() -> int:\n    """Tells the time."""\ndef helper(): 0\n'
    )
    write_lines(tmp_path / "rows.jsonl", ROWS)
    (tmp_path / "job.txt").write_text(
        f"# The overrides alone.\nactor_rollout_ref.model.path={tiny}\ndata.train_files=rows.jsonl\n"
        "data.val_files=rows.jsonl trainer.n_gpus_per_node=1 \\\n"
        "+actor_rollout_ref.rollout.multi_turn={tool_config_path:tools.yaml,max_assistant_turns:3}\n"
        "actor_rollout_ref.rollout.multi_turn.function_tool_path=plain.py\n"
    )
    keys, _ = imported("job.txt", cwd=tmp_path)
    assert (keys["tools.max_turns"], keys["tools.max_calls"], keys["tools.reward_weight"]) == (2, 1, 0)
    troupe("import", "job.txt", "--out", "run.json", cwd=tmp_path)
    plan = troupe("check", tmp_path / "run.json", *sets({"tools.interpreter": sys.executable})).stdout
    assert "crawl, now, search" in plan


def test_a_config_for_trl_trains_with_trls_defaults(tmp_path, tiny):
    (tmp_path / "rows").mkdir()
    write_lines(tmp_path / "rows/train.jsonl", ROWS)
    (tmp_path / "my_rewards.py").write_text("def one(completions, **_):\n    return [1.0] * len(completions)\n")
    (tmp_path / "grpo.yaml").write_text(
        f"model_name_or_path: {tiny}\ndataset_name: rows\nreward_funcs: [my_rewards.one]\nreward_weights: [0.5]\n"
        "num_generations: 4\nmax_completion_length: 8\nmin_p: 0.1\nlearning_rate: 1e-3\nwarmup_steps: 0.25\n"
        "eval_strategy: no\nreport_to: none\n"
    )
    (tmp_path / "job.sh").write_text("trl grpo --config grpo.yaml --max_steps 4 --gradient_accumulation_steps=2\n")
    troupe("import", "job.sh", "--out", "run.json", cwd=tmp_path)
    troupe("train", tmp_path / "run.json", *sets({"reward.interpreter": sys.executable}))
    steps = read_lines(tmp_path / "runs/run/metrics.jsonl")
    assert [step["learning_rate"] for step in steps] == pytest.approx([1e-3, 1e-3, 2e-3 / 3, 1e-3 / 3])
    assert {(step["groups"], step["samples"], step["reward_mean"]) for step in steps} == {(4, 16, 0.5)}


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (
            {"reward_funcs": ["accuracy_reward"], "num_processes": 4, "steps_per_generation": 2, "beta": 0.04}
            | {"loss_type": "cispo", "epsilon_high": 5.0, "eval_strategy": "steps", "dataset_config": "main"},
            {"trainer.prompts_per_step": 4, "sync.every_steps": 2, "algorithm.clip_high": 4, "rollout.workers": 4}
            | {"algorithm.kl_estimator": "k2", "data.validation": "hub:o/d/main:test", "validation.samples": 8},
        ),
        (
            {"num_generations": 8, "use_vllm": True, "use_peft": True, "scale_rewards": False},
            {"algorithm.importance_mask": "sequence", "algorithm.mask_high": 3, "algorithm.advantage": "group_mean"}
            | {"lora.rank": 16, "lora.alpha": 32, "lora.targets": ["q_proj", "v_proj"], "run.seed": 42},
        ),
        ({"normalize_advantages": False}, {"algorithm.name": "rloo", "algorithm.kl_coef": 0.05}),
        ({"teacher_model_name_or_path": "o/t"}, {"algorithm.name": "distill", "teacher.path": "o/t"}),
        (
            {"datasets": [{"path": "json", "data_files": {"train": "/a.json", "test": "/b.json"}}, {"path": "o/e"}]},
            {"data.train": ["/a.json", "hub:o/e:train"]},
        ),
        ({"max_length": None}, {"data.max_prompt_tokens": 10**9}),
        ({}, {"algorithm.name": "sft", "trainer.learning_rate": 2e-5, "trainer.epochs": 3}),
    ],
)
def test_each_of_trls_trainers_is_translated(tmp_path, config, expected):
    (tmp_path / "args.json").write_text(json.dumps({"model_name_or_path": "o/m", "dataset_name": "o/d"} | config))
    keys, _ = imported(tmp_path / "args.json")
    assert {key: keys.get(key) for key in expected} == expected


@pytest.mark.parametrize(
    ("script", "ranks"),
    [
        ("torchrun --nnodes 2 --nproc-per-node 8 trl/scripts/grpo.py --beta 0", 16),
        ("trl sft --nproc_per_node 4", 4),
        ("accelerate launch --config_file zero3.yaml grpo.py", 6),
        (f'n=3; srun bash -c "{LAUNCH} trainer.nnodes=$n"', 24),
        (f"command='{LAUNCH} trainer.nnodes=2'; eval $command", 16),
        (f"n=(1 2); n[1]=4; {LAUNCH} trainer.nnodes=${{n[1]}}", None),
        (f"n=2; ((n *= 2)); {LAUNCH} trainer.nnodes=$n", None),
        (f"for n in {{2..4}}; do {LAUNCH} trainer.nnodes=$n; done", None),
    ],
)
def test_the_ways_to_start_a_job_give_its_ranks_or_say_that_they_cannot(tmp_path, script, ranks):
    (tmp_path / "zero3.yaml").write_text("num_processes: 6\n")
    (tmp_path / "job.sh").write_text(script)
    keys, account = imported("job.sh", "data.seed=7" if LAUNCH in script else "seed=7", cwd=tmp_path)
    assert keys["run.seed"] == 7 and keys["trainer.ranks"] == (ranks or 8)
    assert ("depends on a command" in account["Missing"]) == (ranks is None)


def random_script(draws):
    """Returns a script that hands verl the values of some variables, after random assignments and branches."""

    def number(depth=2):
        if depth == 0 or draws.random() < 0.3:
            return draws.choice(["n", "$n", "7", "010", "-2"])
        return f"({number(depth - 1)} {draws.choice(['+', '-', '*', '<', '==', '&&'])} {number(depth - 1)} % 5)"

    def word(depth=2):
        name = draws.choice("abc")
        plain = ["x", "p/q.r", "'s t'", '""', f"${name}", f'"${name}"', f"${{#{name}}}", f"$(( {number()} ))", r"\ "]
        plain += [f"${{{name}##*/}}", f'"${{{name}%.*}}"', '"${list[1]}"', "${#list[@]}", '"${list[*]}"']
        if depth == 0 or draws.random() < 0.6:
            return draws.choice(plain)
        inner, operation = word(depth - 1), draws.choice([":-", "-", ":+", "+"])
        return draws.choice([f"${{{name}{operation}{inner}}}", f'"$(echo y {inner})"', f"{inner}.{word(depth - 1)}"])

    def command(depth=2):
        name = draws.choice("abc")
        if depth == 0 or draws.random() < 0.5:
            assignments = [f"{name}={word()}", f"export {name}={word()}", f"{name}+={word()}", f"unset {name}"]
            return draws.choice([*assignments, f"list+=({word()} {word()})", f"n=$(( {number()} % 9 ))"])
        test = draws.choice([f'[ -n "${name}" ]', f"[[ ${name} == *x* || $n -gt 2 ]]", f"! (( {number()} ))"])
        first, second = command(depth - 1), command(depth - 1)
        return draws.choice(
            [
                f"if {test}; then\n  {first} # it's so\nelse {second}; fi",
                f"{test} && {{ {first}; }} || {{ {second}; }}",
                f'case "${name}" in "" | p/*) {first} ;; *) {second} ;; esac',
                f"for {name} in {word()} z; do {first}; done",
                f"f{depth}() {{ local c=y; {name}=$1; {first}; }}; f{depth} {word()}",
                f"( {first}; exit )",
            ]
        )

    values = " ".join(f'"+data.apply_chat_template_kwargs.{name}=<${name}>"' for name in "abcn")
    commands = "\n".join(command() for _ in range(8))
    return f'n=3 list=()\n{commands}\n{LAUNCH} {values} "$(echo data.prompt_key=k "${{list[@]}}" .)"\n'


def test_random_scripts_are_read_as_bash_runs_them(tmp_path):
    stand_in = 'python3() { printf "%s\\0" "${@:3}"; }\n'
    for seed in range(int(os.environ.get("TROUPE_SCRIPTS", "40"))):
        script = random_script(random.Random(seed))
        (tmp_path / "job.sh").write_text(script)
        words = subprocess.check_output(["bash", "-c", stand_in + script], text=True).split("\0")[:-1]
        assert len(words) == 5 and imported(tmp_path / "job.sh")[0] == imported(*words)[0], script


@pytest.mark.parametrize(
    "saved", [{"encoding": "utf-8-sig"}, {"encoding": "utf-16"}, {"newline": "\r\n"}, {"newline": "\r"}]
)
def test_a_script_or_a_config_gives_the_same_however_it_is_saved(tmp_path, saved):
    for name, text in (("job.sh", SCRIPT), ("JOB.YAML", "data:\n  train_batch_size: 512\n  seed: 1\n")):
        results = []
        for options in ({}, saved):
            (tmp_path / name).write_text(text, **options)
            results.append(imported(tmp_path / name, env=os.environ | {"MODEL": "o/m"}))
        assert results[0] == results[1]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("job.sh", SCRIPT, "line 13: the script needs MODEL in the environment: name a model"),
        ("job.sh", "echo It has moved. >&2\nexit 1", "line 2: the script exits .* It has moved."),
        ("job.sh", "ls\n", "starts neither"),
        ("job.sh", "a=1\nif true; then b='", "line 2: expected '"),
        ("job.sh", "a=x; while true; do a=$a$a; done", "too many steps"),
        ("job.sh", "f() { f; }; f", "too deeply"),
        ("job.sh", "a=" + "$(" * 10_000, "levels of nesting"),
        ("job.sh", f"{LAUNCH} data.train_batch_size=many", 'data.train_batch_size is "many", but must be a number'),
        ("job.yaml", "a: 1\na: 2\n", 'line 2: the key "a" is there twice'),
        ("job.yaml", "a: [1\nb: 2\n", "line 2: this is not valid YAML"),
        ("job.yaml", "a0: &a0 [1]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(60)), "aliases"),
        ("job.py", "GRPOConfig()", "to_json_string"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_input_is_refused_by_its_cause(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    assert re.search(message, troupe("import", name, "--out", "run.json", status=2, cwd=tmp_path).stderr)
    assert not (tmp_path / "run.json").exists()


def test_a_value_that_only_running_would_tell_is_missing_and_text_stays_text(tmp_path):
    (tmp_path / "job.sh").write_text(f"{LAUNCH} trainer.nnodes=$(wc -l < hosts) 'trainer.x={{a\x1b:1}}' a.b='\x1b[2J'")
    result = troupe("import", tmp_path / "job.sh")
    assert re.search(r"trainer.nnodes=.*depends on a command", result.stderr)
    assert "\x1b" not in result.stdout + result.stderr


@pytest.mark.skipif("TROUPE_VERL" not in os.environ, reason="TROUPE_VERL names no checkout of verl")
def test_verls_own_examples_pass_the_check(tmp_path):
    shape = {"num_attention_heads": 64, "num_key_value_heads": 64, "head_dim": 2, "max_position_embeddings": 65536}
    model = str(save_model(tmp_path / "model", "qwen3_moe", num_experts=64, **shape))
    rows = str(write_lines(tmp_path / "rows.jsonl", ROWS[::2] * 512))
    (tmp_path / "reward.py").write_text("def compute_score(solution_str):\n    return len(solution_str)\n")
    rewards = {"model": str(save_classifier(tmp_path / "scorer")), "python": str(tmp_path / "reward.py")}

    def with_stand_ins(file):
        file["data"] |= {"train": rows, "validation": rows}
        teacher = file.get("teacher", {})
        for part in (file["model"], file.get("critic", {}), teacher, *teacher.get("parts", [])):
            if "path" in part:
                part["path"] = model
        if "path" in file["reward"]:
            file["reward"]["path"] = rewards[file["reward"]["type"]]
        return file

    examples, passed = Path(os.environ["TROUPE_VERL"], "examples"), []
    for kind in ("grpo", "ppo", "on_policy_distillation"):
        for script in sorted(examples.glob(f"{kind}_trainer/*.sh")):
            if re.search(r"_vl_|_video_|4_1v|minicpm_o", script.name):
                continue
            result = subprocess.run([TROUPE, "import", script], capture_output=True, text=True)
            if result.returncode == 0:
                (tmp_path / "run.json").write_text(json.dumps(with_stand_ins(without_comments(result.stdout))))
                result = subprocess.run([TROUPE, "check", tmp_path / "run.json"], capture_output=True, text=True)
            passed.append(result.returncode == 0)
            print(kind, script.name, "passes" if passed[-1] else result.stderr)
    print(f"{sum(passed)} of {len(passed)} pass")
    assert sum(passed) >= 0.85 * len(passed) > 0
