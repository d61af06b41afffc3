// The input is a script for verl or TRL, a YAML file that it may name, and one override.

#include "support/target.hpp"
#include <troupe/engine/import/translation.hpp>

namespace troupe::fuzz {

std::vector<std::string> seeds() {
  const std::string script = R"sh(n=$((2 * (3 + 1))); a=(data.train_batch_size=$n "x.y=${B:-${n%2}}")
f() { for v in "$@"; do [[ $v == a* && -n $n ]] || continue; a+=($v); done; }; f a.b=1
case $(probe && echo npu || echo `pwd`) in npu) exit 1;; *) cat <<END >f
END
;; esac
if (( n > 1 )); then python3 -m verl.trainer.main_ppo "${a[@]}" "$@"; fi)sh";
  return {join({script, "tools:\n- {class_name: a.B, config: &c {type: native}, tool_schema: {<<: *c}}",
                "+actor_rollout_ref.rollout={multi_turn:{tool_config_path:job.yaml}}"}),
          join({"accelerate launch --num_processes 2 grpo.py --config job.yaml --use_vllm --beta=0.1",
                "reward_funcs: [a.b]\nreward_weights: [1]\ndatasets: [{path: o/d}]\nwarmup_steps: 0.1", ""}),
          join({"distillation.enabled=True distillation.teacher_models.a.model_path=t data.seed='${trainer.nnodes}'",
                "", ""})};
}

void run(std::string_view input) {
  const auto [script, yaml, extra] = split<3>(input);
  const fs::path folder = put_file("job.yaml", yaml).parent_path();
  std::vector<std::string> arguments{put_file("job.sh", script)};
  if (!extra.empty()) arguments.emplace_back(extra);
  const Translation translation = translate(read_peer_job(arguments, "", folder), folder);
  require(translation.account().find('\x1b') == std::string::npos, "the account has no escape");
  require(parse_typed_object(translation.run_file(), "run.json").is_object(), "the run file is JSON");
}

}  // namespace troupe::fuzz
