#include <map>
#include <ranges>
#include <thread>

#include <troupe/engine/checkpoint/run_folder.hpp>
#include <troupe/engine/cluster/placement.hpp>
#include <troupe/engine/config/derived.hpp>
#include <troupe/engine/config/device.hpp>
#include <troupe/engine/config/keys.hpp>
#include <troupe/engine/config/run_file.hpp>
#include <troupe/engine/plan/plan.hpp>
#include <troupe/engine/rollout/kv_budget.hpp>
#include <troupe/engine/schedule/ledger.hpp>
#include <troupe/engine/sources/built_in_tasks.hpp>
#include <troupe/engine/sources/data_files.hpp>
#include <troupe/engine/sources/read_rows.hpp>
#include <troupe/engine/sources/survey.hpp>
#include <troupe/io/hash.hpp>
#include <troupe/io/host.hpp>
#include <troupe/io/terminal.hpp>
#include <troupe/kernels/cpu/cores.hpp>
#include <troupe/models/share.hpp>

namespace troupe {
namespace {

/// A run's rows, and what scores them.
struct Problems {
  RowStore train, held_out;
  Reward reward;
};

RowStore stored(const std::vector<Row>& rows, const RunConfig& config, std::int64_t max_rows) {
  RowStore store(offload_folder(config));
  for (const Row& row : rows | std::views::take(max_rows)) store.add(RowStore::Packed(row));
  return store;
}

Problems read_task(const RunConfig& config, const RewardFunction& own_reward, const Tools& tools) {
  const bool built_in = !config.data.task.empty();
  const bool tools_reward = std::ranges::any_of(std::views::values(tools.by_name), &Tools::Entry::stateful);
  TaskData task = built_in ? make_task(config.data.task, config.run.seed) : TaskData{};
  if (own_reward) {
    task.reward = {.score = own_reward, .needs_fields = true};
  } else if (!config.reward.type.empty() || !config.reward.parts.text.empty() || (!built_in && !tools_reward)) {
    task.reward = make_reward(config);
  } else if (!built_in) {
    task.reward = {[](const Completion&) { return 0.0; }};
  }
  const std::int64_t all = std::numeric_limits<std::int64_t>::max();
  const std::int64_t held_out = config.validation.max_prompts.value_or(all);
  if (built_in) return {stored(task.train, config, all), stored(task.held_out, config, held_out), task.reward};
  const RowNeeds needs{task.reward.answer, task.reward.needs_fields || !tools.empty(),
                       std::bind_front(&Reward::objection, &task.reward)};
  const auto train_from = training_files(config.data), held_out_from = held_out_files(config.data);
  return {read_rows(train_from, config, needs), read_rows(held_out_from, config, needs, held_out), task.reward};
}

bool has_chats(const RowStore& rows) {
  return std::ranges::any_of(std::views::iota(std::int64_t{0}, rows.size()),
                             [&](std::int64_t row) { return rows.outline(row).shape != 0; });
}

/// By a file's name, so that the run's folder may move. Files of one name share an entry.
Checksums code_checksums(const Reward& reward, const Tools& tools) {
  Checksums all;
  const auto add = [&](std::string_view owner, const Sources& sources) {
    for (const auto& [path, text] : sources) {
      all[fmt::format("{}: {}", owner, fs::path(path).filename().string())] +=
          fmt::format("{:016x}", checksum(std::as_bytes(std::span(text))));
    }
  };
  for (const RewardPart& part : reward.parts) add("reward", part.sources);
  add("tools", tools.sources);
  return all;
}

/// It has a model of its own, since a plan's moves and is replaced.
Tokenize tokenizer_of(const Plan& plan) {
  const auto model = std::make_shared<const Model>(plan.model);
  const auto encoder = std::make_shared<PromptEncoder>(*model, plan.has_tools ? plan.tools.schemas : Json(), plan.date);
  return [model, encoder](const Row& row) { return encoder->prompt(row); };
}

/// Counts the rows that the run needs to know of before it starts.
void count_prompts(const Plan& plan) {
  const RunConfig& config = plan.config;
  if (config.trainer.epochs && plan.train.uncounted() > 0) {
    Terminal().line(fmt::format("tokenizing {} prompts that may be too long, to find the end of trainer.epochs",
                                plan.train.uncounted()));
    plan.train.count_all();
  }
  plan.held_out.count_all();
  for (const auto& [dataset, name] : {std::pair(&plan.train, "training"), std::pair(&plan.held_out, "held-out")}) {
    if (dataset->size() > 0 || dataset->skipped() == 0) continue;
    throw InputError(
        "{}: all {} {} prompts are over {} tokens. Raise data.max_prompt_tokens, or lower rollout.max_new_tokens",
        config.source, dataset->skipped(), name, plan.prompt_limit);
  }
  // A resume finds its place here, where that holds up no other role.
  if (const std::int64_t trained = plan.start.position.prompts; trained > 0 && plan.train.uncounted() > 0) {
    PromptOrder(plan.train, config.data.shuffle, config.run.seed).at(trained - 1);
  }
}

std::int64_t prompt_limit(const RunConfig& config, const ModelSpec& spec) {
  const std::int64_t room = spec.context - config.rollout.max_new_tokens;
  if (room < 1) {
    throw InputError(
        "{}: rollout.max_new_tokens is {}, which leaves no room for a prompt in the model's {} positions. "
        "Lower it",
        config.source, config.rollout.max_new_tokens, spec.context);
  }
  return std::min(config.data.max_prompt_tokens, room);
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
    if (place.role == "trainer") most = std::max(most, ++trainers[place.host]);
  }
  return most;
}

/// The trainers' usual share of a host. A resume keeps the number, on whatever host.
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

}  // namespace

Plan make_plan(RunConfig config, const PlanOptions& options) {
  keep_stored_objective(config);
  const bool has_own_clip = sets_clip(config.algorithm);
  config = completed(std::move(config));
  if (config.cluster.hosts.empty() && !uses_gpu(config) &&
      !(config.trainer.offload.empty() && config.rollout.offload.empty())) {
    check_writable(offload_folder(config), config.source + ": cluster.offload_dir");
  }
  Tools tools = make_tools(config, options.tools);
  Problems task = read_task(config, options.reward, tools);
  const std::uint64_t data_checksum = task.train.checksum();
  const Checksums code = code_checksums(task.reward, tools);
  const Resume resume = find_resume(config, data_checksum, code, options.allow_changes);
  const CheckpointState start = start_of(resume, config);
  if (config.run.deterministic && !config.trainer.threads) config.trainer.threads = fixed_threads(config, resume);
  if (const auto steps = config.trainer.steps; steps && *steps < start.position.step) {
    throw InputError("{}: trainer.steps is {}, but {} has reached step {}. Raise it, or set run.dir to start anew",
                     config.source, *steps, config.run.dir, start.position.step);
  }

  auto [model, tensors] = open_start(config, resume.checkpoint);
  Json scoring{config.validation.samples, config.validation.temperature, config.rollout.max_new_tokens,
               config.rollout.stop,       config.rollout.top_k,          config.rollout.top_p,
               config.rollout.dtype,      task.reward.identity};
  if (!tools.empty()) scoring.push_back({tools.schemas, config.tools.max_turns, config.tools.reward_weight});
  Plan plan{{.config = config, .model = std::move(model), .start = start}, std::move(tensors)};
  if (has_chats(task.train) || has_chats(task.held_out)) add_end_of_turn(plan.model);
  plan.base_dtype = plan.initial_tensors.base_dtype(config);
  plan.model_commit = resume.checkpoint ? resume.checkpoint->read_model_commit() : commit_of(config.model);
  plan.sets_clip = has_own_clip;
  plan.code_checksums = code;
  plan.reward = task.reward;
  plan.tools = std::move(tools);
  plan.has_tools = !plan.tools.empty();
  if (plan.has_tools) plan.dialogue.emplace(plan.model, plan.tools.schemas, config);
  plan.data_checksum = data_checksum;
  plan.held_out_checksum = task.held_out.checksum(scoring);
  plan.resume = resume;
  if (resume.checkpoint && !options.allow_changes) plan.model_checksums = resume.checkpoint->read_model_checksums();
  const ModelSpec& spec = plan.model.spec;
  check_tensor_parallel(spec, config.trainer.tensor_parallel, config.source + ": trainer.tensor_parallel");
  plan.prompt_limit = prompt_limit(config, spec);
  plan.date = resume.checkpoint ? resume.checkpoint->read_date() : today();
  const Tokenize tokenize = tokenizer_of(plan);
  plan.train = survey(std::move(task.train), tokenize, plan.prompt_limit);
  plan.held_out = survey(std::move(task.held_out), tokenize, plan.prompt_limit);
  count_prompts(plan);
  plan.prompts = {plan.train.longest(), plan.train.estimate.mean_tokens, plan.held_out.size(), plan.held_out.longest()};
  if (config.rollout.kv_cache_mib > 0) require_one_sequence(spec, config, plan.prompts.longest_of_all());
  plan.end = end_of_run(config, plan.train.size(), start.position);
  return plan;
}

RunConfig reward_config(const Plan& plan) {
  RunConfig config = plan.config;
  // As seen from the start, so that a reward that reads it gives the same scores after a restart.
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
  plan.end = end_of_run(plan.config, plan.train.size(), plan.start.position);
  rewind_run_folder(plan.config.run.dir, plan.resume);
}

}  // namespace troupe
