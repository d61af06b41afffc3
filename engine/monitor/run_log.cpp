#include <algorithm>
#include <cmath>
#include <map>

#include <troupe/engine/checkpoint/held_out.hpp>
#include <troupe/engine/checkpoint/logs.hpp>
#include <troupe/engine/config/derived.hpp>
#include <troupe/engine/monitor/run_log.hpp>
#include <troupe/engine/train/advantages.hpp>

namespace troupe {
namespace {

constexpr std::size_t held_out_examples = 8;
// A reward may invent names without end.
constexpr std::size_t max_detail_names = 256;

File open_log(const Plan& plan, const char* name) { return {fs::path(plan.config.run.dir) / name, File::Mode::append}; }

/// NaN becomes null.
Json append(File& log, Json line) {
  line["format_version"] = log_format_version;
  log.write(to_text(line) + '\n');
  return line;
}

std::string key_of(const std::string& detail) {
  const bool is_troupes =
      detail.starts_with("tools/") || detail.starts_with("episode/") || detail.starts_with("agent/");
  return is_troupes ? detail : "reward/" + detail;
}

struct Totals {
  explicit Totals(const StepRecord& record) {
    for (const Filtered& group : record.filtered) {
      if (group.reason == equal_rewards_reason) ++filtered_groups;
      for (const double one : group.rewards) {
        if (std::isnan(one)) continue;
        ++scored;
        reward += one;
      }
    }
    for (const Group& group : record.groups) {
      prompt_tokens += std::ssize(group.task.prompt);
      if (has_equal_rewards(group)) ++equal_reward_groups;
      for (const Trajectory& sample : group.samples) add(group.task, sample);
    }
  }

  void add(const Task& task, const Trajectory& sample) {
    const std::int64_t trained_version = task.step - 1;
    const auto [oldest, newest] = versions_of(task, sample);
    ++samples;
    completion_tokens += std::ssize(sample.tokens);
    if (sample.stop == Stop::length) ++cut_off;
    if (oldest != newest) ++partial;
    staleness_max = std::max(staleness_max, trained_version - oldest);
    for (const std::int64_t version : sample.versions) {
      staleness += trained_version - version;
      const auto bin = static_cast<std::size_t>(std::max<std::int64_t>(0, trained_version - version));
      tokens_by_staleness.resize(std::max(tokens_by_staleness.size(), bin + 1));
      ++tokens_by_staleness[bin];
    }
    if (std::isnan(sample.reward)) {
      ++unscored;
    } else {
      ++scored;
      reward += sample.reward;
    }
  }

  static double ratio(auto part, std::int64_t whole) { return static_cast<double>(part) / static_cast<double>(whole); }
  double reward_mean() const { return ratio(reward, scored); }

  std::int64_t samples = 0, scored = 0, unscored = 0, cut_off = 0, partial = 0, equal_reward_groups = 0,
               filtered_groups = 0;
  std::int64_t prompt_tokens = 0, completion_tokens = 0, staleness = 0, staleness_max = 0;
  std::vector<std::int64_t> tokens_by_staleness;
  double reward = 0;
};

/// Adds the mean of each of the reward's details, over the samples that have it.
Json with_details(Json line, const std::vector<Group>& groups) {
  std::int64_t timed_out = 0;
  std::map<std::string, std::pair<double, std::int64_t>> sums_and_counts;
  for (const Group& group : groups) {
    for (const Trajectory& sample : group.samples) {
      for (const auto& [name, value] : sample.details) {
        if (name == timed_out_detail) {
          timed_out += value != 0 ? 1 : 0;
        } else if (sums_and_counts.size() < max_detail_names || sums_and_counts.contains(name)) {
          sums_and_counts[name].first += value;
          ++sums_and_counts[name].second;
        }
      }
    }
  }
  line["timed_out_samples"] = timed_out;
  for (const auto& [name, total] : sums_and_counts) line[key_of(name)] = Totals::ratio(total.first, total.second);
  return line;
}

/// Each turn has the text that it added to the context, and then the text that was sampled.
Json turns_of(const Trajectory& sample, const Tokenizer& tokenizer) {
  const auto text = [&](std::int64_t first, std::int64_t end) {
    return tokenizer.decode(std::span(sample.tokens).subspan(first, end - first), false);
  };
  Json turns = Json::array();
  // It maps the last token of each branch so far to that branch's number.
  std::map<std::int64_t, std::int64_t> leaves{{-1, 0}};
  std::int64_t start = 0;
  for (const auto [first, end] : sample.turns) {
    const auto branch = std::ranges::lower_bound(sample.branches, start, {}, &Branch::first);
    const std::int64_t parent = branch != sample.branches.end() && branch->first == start ? branch->parent : start - 1;
    const auto leaf = leaves.extract(parent);
    const std::int64_t number = leaf ? leaf.mapped() : std::ssize(leaves);
    leaves.emplace(end - 1, number);
    const auto before = std::ranges::upper_bound(sample.turns, parent, {}, &Turn::end) - sample.turns.begin();
    turns.push_back({{"branch", number},
                     {"follows", parent < 0 ? Json() : Json(before)},
                     {"context", text(start, first)},
                     {"text", text(first, end)}});
    start = end;
  }
  return turns;
}

Json sample_line(const Task& task, std::size_t index, const Trajectory& sample) {
  Json line{{"step", task.step},
            {"epoch", task.epoch},
            {"row", task.row},
            {"sample", index},
            {"prompt_ids", task.prompt},
            {"completion_ids", sample.tokens},
            {"logprobs", sample.logprobs},
            {"versions", sample.versions},
            {"loss_mask", sample.loss_mask},
            {"text", sample.text},
            {"answer", task.answer},
            {"reward", sample.reward},
            {"penalty", sample.penalty},
            {"advantage", sample.advantage},
            {"stop", name_of(sample.stop)}};
  for (const auto [first, parent] : sample.branches) line["branches"].push_back({first, parent});
  if (!sample.token_advantages.empty()) line["token_advantages"] = sample.token_advantages;
  if (!sample.teacher_logprobs.empty()) line["teacher_logprobs"] = sample.teacher_logprobs;
  if (!sample.messages.empty()) line["messages"] = parse_json(sample.messages, "an episode");
  for (const auto& [name, value] : sample.details) line[key_of(name)] = value;
  return line;
}

}  // namespace

RunLog::RunLog(const Plan& plan)
    : plan_(plan),
      metrics_(open_log(plan, "metrics.jsonl")),
      rollouts_(open_log(plan, "rollouts.jsonl")),
      dropped_(open_log(plan, "dropped.jsonl")),
      validation_(open_log(plan, "validation.jsonl")),
      events_(open_log(plan, "events.jsonl")) {}

void RunLog::write_samples(const Group& group) {
  const Tokenizer& tokenizer = plan_.model.tokenizer;
  for (std::size_t i = 0; i < group.samples.size(); ++i) {
    const Trajectory& sample = group.samples[i];
    Json line = sample_line(group.task, i, sample);
    if (i == 0) line["prompt"] = tokenizer.decode(group.task.prompt, true);
    if (plan_.config.run.log_routes && !sample.routes.empty())
      line.update({{"prompt_routes", prompt_routes_of(group.task, sample)}, {"routes", sample.routes}});
    if (!sample.turns.empty()) line["turns"] = turns_of(sample, tokenizer);
    if (!plan_.has_reward) line["reward"] = nullptr;
    append(rollouts_, std::move(line));
  }
}

Json RunLog::write(const StepRecord& record, const BusySeconds& busy) {
  const auto logged = std::min(std::ssize(record.groups), plan_.config.run.log_groups_per_step);
  for (const Group& group : std::span(record.groups).first(logged)) write_samples(group);
  const StepReport& report = record.report;
  for (const Filtered& group : record.filtered) {
    append(dropped_, {{"step", report.step},
                      {"epoch", group.epoch},
                      {"row", group.row},
                      {"reason", group.reason},
                      {"reward", group.reward()}});
  }
  const Totals totals(record);
  Json line{{"step", report.step},
            {"reward_mean", plan_.has_reward ? totals.reward_mean() : NAN},
            {"loss", report.loss},
            {"grad_norm", report.grad_norm},
            {"entropy", report.entropy},
            {"kl", report.kl},
            {"learning_rate", report.learning_rate},
            {"clip_fraction", report.clip_fraction},
            {"left_out_fraction", report.left_out_fraction},
            {"reused_prompt_share", report.reused_prompt_share},
            {"replayed_share", report.replayed_share},
            {"logprob_gap_mean", report.logprob_gap_mean},
            {"logprob_gap_max", report.logprob_gap_max},
            {"staleness_max", totals.staleness_max},
            {"staleness_mean", Totals::ratio(totals.staleness, totals.completion_tokens)},
            {"tokens_by_staleness", totals.tokens_by_staleness},
            {"groups", record.groups.size()},
            {"equal_reward_groups", plan_.has_reward ? totals.equal_reward_groups : 0},
            {"filtered_groups", totals.filtered_groups},
            {"dropped_groups", std::ssize(record.filtered) - totals.filtered_groups},
            {"samples", totals.samples},
            {"cut_off_samples", totals.cut_off},
            {"partial_samples", totals.partial},
            {"unscored_samples", totals.unscored},
            {"prompt_tokens", totals.prompt_tokens},
            {"completion_tokens", totals.completion_tokens},
            {"trained_tokens", report.trained_tokens},
            {"micro_batches", report.micro_batches},
            {"skipped_steps", report.skipped_steps},
            {"step_seconds", record.step_seconds},
            {"train_seconds", report.train_seconds},
            {"reduce_seconds", report.reduce_seconds},
            {"sync_seconds", report.sync_seconds},
            {"checkpoint_busy_seconds", busy.checkpoint},
            {"elapsed_seconds", record.elapsed_seconds},
            {"peak_memory_mib", std::round(report.peak_memory_mib)}};
  for (const auto& [role, seconds] : busy.roles) line[role + "_busy_seconds"] = seconds;
  if (!std::isnan(report.teacher_kl) || (!plan_.has_reward && !is_supervised_learning(plan_.config)))
    line["teacher_kl"] = report.teacher_kl;
  if (plan_.model.spec.routing.layers > 0) {
    line.update({{"routing_mismatch", report.routing_mismatch},
                 {"expert_peak_load", report.expert_peak_load},
                 {"idle_experts", report.idle_experts}});
  }
  if (plan_.critic) {
    line.update({{"value_loss", report.value_loss},
                 {"value_grad_norm", report.value_grad_norm},
                 {"value_mean", report.value_mean},
                 {"explained_variance", report.explained_variance},
                 {"value_clip_fraction", report.value_clip_fraction}});
  }
  return append(metrics_, with_details(std::move(line), record.groups));
}

Json RunLog::write(const HeldOutRecord& record) {
  // An evaluation has a scratch folder, from which `troupe eval` copies these.
  for (const Group& group : std::span(record.groups).first(plan_.evaluates ? record.groups.size() : 0))
    write_samples(group);
  Json examples = Json::array();
  for (const auto& [task, samples, dropped] :
       std::span(record.groups).first(std::min(record.groups.size(), held_out_examples))) {
    examples.push_back({{"row", task.row},
                        {"prompt", plan_.model.tokenizer.decode(task.prompt, true)},
                        {"answer", task.answer},
                        {"text", samples.front().text}});
    if (plan_.has_reward) examples.back()["reward"] = samples.front().reward;
  }
  Json line{{"step", record.groups.front().task.step}};
  if (plan_.has_reward) {
    line.update(held_out_figures(record.groups, plan_.config.validation));
  } else {
    line.update({{"prompts", record.groups.size()},
                 {"samples", std::ssize(record.groups) * record.groups.front().task.samples}});
  }
  line["checksum"] = plan_.held_out_checksum;
  if (is_supervised_learning(plan_.config)) {
    line.update({{"loss", record.loss}, {"best_by", "loss"}});
  } else {
    if (const double kl = teacher_kl(record.groups); !std::isnan(kl)) line["teacher_kl"] = kl;
    if (is_ranked_by_teacher(plan_.config, plan_.has_reward, record.groups)) line["best_by"] = "teacher_kl";
    line["examples"] = examples;
  }
  return append(validation_, with_details(std::move(line), record.groups));
}

Json RunLog::write(const Event& event) {
  Json line{{"event", event.name}, {"role", event.role}, {"rank", event.rank},
            {"host", event.host},  {"pid", event.pid},   {"time", event.time}};
  if (event.version >= 0) line["version"] = event.version;
  if (!event.detail.empty()) line["detail"] = event.detail;
  for (const auto& [name, value] : event.figures) line[name] = value;
  return append(events_, line);
}

void RunLog::sync() {
  for (File* log : {&metrics_, &rollouts_, &dropped_, &validation_, &events_}) log->sync();
}

}  // namespace troupe
