#include <map>
#include <thread>

#include <troupe/engine/checkpoint/run_folder.hpp>
#include <troupe/engine/cluster/placement.hpp>
#include <troupe/engine/config/derived.hpp>
#include <troupe/engine/config/device.hpp>
#include <troupe/engine/config/keys.hpp>
#include <troupe/engine/config/run_file.hpp>
#include <troupe/engine/plan/layout.hpp>
#include <troupe/engine/plan/other_models.hpp>
#include <troupe/engine/plan/plan.hpp>
#include <troupe/engine/plan/plan_rows.hpp>
#include <troupe/engine/rollout/kv_budget.hpp>
#include <troupe/engine/schedule/ledger.hpp>
#include <troupe/io/hash.hpp>
#include <troupe/io/host.hpp>
#include <troupe/kernels/cpu/cores.hpp>
#include <troupe/models/share.hpp>

namespace troupe {
namespace {

/// The key is a file's name, so that the run's folder may move. Files of one name share an entry.
Checksums code_checksums(const Reward& reward, const Tools& tools, const std::optional<Agent>& agent) {
  Checksums all;
  const auto add = [&](std::string_view owner, const Sources& sources) {
    for (const auto& [path, text] : sources) {
      all[fmt::format("{}: {}", owner, fs::path(path).filename().string())] +=
          fmt::format("{:016x}", text_checksum(text));
    }
  };
  for (const RewardPart& part : reward.parts) add("reward", part.sources);
  add("tools", tools.sources);
  if (agent) add("agent", agent->sources);
  return all;
}

CheckpointState start_of(const Resume& resume, const RunConfig& config) {
  return resume.checkpoint ? state_for(*resume.checkpoint, config) : CheckpointState{};
}

std::int64_t most_trainers_on_a_host(const RunConfig& config) {
  if (const std::optional<SchedulerTask> task = this_task())
    return std::clamp<std::int64_t>(task->local_count, 1, config.trainer.ranks);
  std::map<std::string, std::int64_t> trainers;
  std::int64_t most = 1;
  for (const Place& place : place_on_hosts(config).places) {
    if (place.role == trainer_role) most = std::max(most, ++trainers[place.host]);
  }
  return most;
}

/// Returns the trainers' usual share of a host. A resume keeps the number, on whatever host.
std::int64_t fixed_threads(const RunConfig& config, const Resume& resume) {
  if (resume.checkpoint) {
    const RunConfig::Trainer before = read_run_file(resume.checkpoint->settings_file()).trainer;
    if (before.threads && before.ranks == config.trainer.ranks) return *before.threads;
  }
  // A scheduler that binds its tasks has given each trainer as many cores as this one.
  if (this_task() && allowed_cores().size() < std::thread::hardware_concurrency())
    return config.run.threads.value_or(available_cores());
  const std::int64_t cores = config.run.threads.value_or(available_cores());
  return std::max<std::int64_t>(1, (cores - cores / 4) / most_trainers_on_a_host(config));
}

void prepare_episodes(Plan& plan) {
  const RunConfig& config = plan.config;
  const Dialogue& dialogue = plan.dialogue.emplace(plan.model, config.tools.format, plan.date);
  if (!plan.tools.by_name.empty()) {
    dialogue.require_answers(/*of_tools=*/true);
    dialogue.format();
  }
  if (plan.tools.user) dialogue.require_answers(/*of_tools=*/false);
  // A sampler hosts enough to keep the agent's processes busy, or else to fill its own steps.
  plan.max_episodes = plan.agent ? plan.agent->episodes_at_once + config.algorithm.group_size
                                 : std::max(samples_in_flight(config), 2 * config.rollout.max_sequences);
}

}  // namespace

Plan make_plan(RunConfig config, const PlanOptions& options) {
  keep_stored_objective(config);
  const bool has_own_clip = sets_clip(config.algorithm), has_default_batch = config.rollout.max_sequences == 0;
  config = completed(std::move(config));
  if (config.cluster.hosts.empty() && !uses_gpu(config) &&
      !(config.trainer.offload.empty() && config.rollout.offload.empty())) {
    check_writable(offload_folder(config), config.source + ": cluster.offload_dir");
  }
  Tools tools = make_tools(config, options.tools);
  Require{config.source}(tools.empty() || !has_agent(config),
                         "an agent runs its own tools. Remove the section tools, or the section agent");
  const std::optional<Agent> agent = has_agent(config) ? std::optional(make_agent(config)) : std::nullopt;
  Rows rows = read_run_rows(config, options.reward, tools);
  const bool has_source = RoleTable(config).first(RoleKind::source) != nullptr;
  const std::uint64_t data_checksum = rows.train.checksum(has_source ? Json("source") : Json());
  std::map<std::string, Model> stage_models = open_stage_models(config);
  Checksums code = code_checksums(rows.reward, tools, agent);
  code.merge(checksums_of_roles(config, stage_models));
  const Resume resume = find_resume(config, data_checksum, code, options.allow_changes);
  const CheckpointState start = start_of(resume, config);
  if (config.run.deterministic && !config.trainer.threads) config.trainer.threads = fixed_threads(config, resume);
  if (const auto steps = config.trainer.steps; steps && *steps < start.position.step) {
    throw InputError("{}: trainer.steps is {}, but {} has reached step {}. Raise it, or set run.dir to start anew",
                     config.source, *steps, config.run.dir, start.position.step);
  }

  auto [model, tensors] = open_start(config, resume.checkpoint);
  const auto [temperature, top_k, top_p, min_p] = distribution_of(config, validation_temperature(config), true);
  Json scoring{
      config.validation.samples, temperature,         config.rollout.max_new_tokens, config.rollout.stop, top_k, top_p,
      config.rollout.dtype,      rows.reward.identity};
  if (min_p > 0) scoring.push_back(min_p);
  if (!tools.empty()) scoring.push_back({tools.schemas, config.tools.max_turns, config.tools.reward_weight});
  if (agent)
    scoring.push_back({config.agent.function, config.agent.kwargs.text, config.agent.max_context_tokens, Json(code)});
  if (config.algorithm.advantage == "none") scoring.push_back({config.algorithm.name, Json(code)});
  Plan plan{{.config = config, .model = std::move(model), .start = start}, std::move(tensors)};
  // A program's source may give messages at any time.
  if (agent || has_chats(rows) || (has_source && rows.train.size() == 0)) add_end_of_turn(plan.model);
  plan.base_dtype = plan.initial_tensors.base_dtype(config);
  plan.model_commit = resume.checkpoint ? resume.checkpoint->read_model_commit() : commit_of(config.model);
  plan.sets_clip = has_own_clip;
  plan.code_checksums = code;
  plan.reward = rows.reward;
  plan.has_reward = rows.has_reward;
  plan.stage_models = std::move(stage_models);
  if (has_critic(config))
    plan.critic = std::make_shared<Model>(open_critic(config, resume.checkpoint, plan.initial_tensors));
  plan.tools = std::move(tools);
  plan.agent = agent;
  plan.data_checksum = data_checksum;
  plan.held_out_checksum = rows.held_out.checksum(scoring);
  plan.resume = resume;
  if (resume.checkpoint && !options.allow_changes) plan.model_checksums = resume.checkpoint->read_model_checksums();
  const ModelSpec& spec = plan.model.spec;
  check_layout(config, spec);
  // Each sequence has megabytes of recurrent state, which a step reads whatever the batch. Only experts need more rows.
  if (has_default_batch && !uses_gpu(config) && spec.state.recurrent_layers > 0 && spec.routing.layers == 0)
    plan.config.rollout.max_sequences /= 2;
  plan.date = resume.checkpoint ? resume.checkpoint->read_date() : today();
  if (agent || !plan.tools.empty()) prepare_episodes(plan);
  add_prompts(plan, std::move(rows));
  check_other_models(plan);
  if (config.rollout.kv_cache_mib > 0 && !is_supervised_learning(config)) {
    grow_default_cache(spec, plan.config, plan.prompts.longest_of_all());
    require_one_sequence(spec, plan.config, plan.prompts.longest_of_all());
  }
  plan.end = end_of_run(config, plan.train.size(), start.position);
  return plan;
}

RunConfig reward_config(const Plan& plan) {
  RunConfig config = plan.config;
  // The count is taken from the start, so that a reward that reads it gives the same scores after a restart.
  config.trainer.steps = std::max<std::int64_t>(1, end_of_run(config, plan.train.size(), {}).step);
  return config;
}

void rewind(Plan& plan) {
  RunConfig pinned = plan.config;
  // Another program may have updated the cache meanwhile.
  if (!plan.model_commit.empty()) pinned.model.revision = plan.model_commit;
  restore_base(pinned, /*has_lock=*/true);
  plan.resume = newest_sound_checkpoint(plan.config.run.dir);
  const std::optional<Checkpoint>& checkpoint = plan.resume.checkpoint;
  if (checkpoint && checkpoint->step > plan.start.position.step)
    plan.model_checksums = checkpoint->read_model_checksums();
  plan.start = start_of(plan.resume, plan.config);
  // The tokenizer and the template stay those in memory.
  plan.initial_tensors = open_start(pinned, checkpoint).second;
  if (plan.critic) open_critic(pinned, checkpoint, plan.initial_tensors);
  plan.end = end_of_run(plan.config, plan.train.size(), plan.start.position);
  rewind_run_folder(plan.config.run.dir, plan.resume);
}

}  // namespace troupe
