#include <algorithm>
#include <cmath>
#include <semaphore>
#include <set>

#include <troupe/engine/plan/reward_trial.hpp>
#include <troupe/engine/reward/scorer.hpp>
#include <troupe/engine/schedule/ledger.hpp>
#include <troupe/engine/tools/toolbox.hpp>
#include <troupe/io/calls/call.hpp>

namespace troupe {
namespace {

constexpr std::size_t max_rows = 8;
constexpr std::string_view shrug = "I do not know.";

/// The first of each data source, among the rows that a run starts with.
std::vector<Task> first_tasks(const Plan& plan) {
  Ledger ledger(plan.config, plan.train, {});
  ledger.add_worker(0);
  std::set<std::string> sources;
  std::vector<Task> tasks;
  for (auto& [worker, task] : ledger.admit(0)) {
    if (tasks.size() < max_rows && sources.insert(task.source).second) tasks.push_back(std::move(task));
  }
  return tasks;
}

/// The row's own answer, marked if the maths checker is to find it.
std::string good_text(const Reward& reward, const Task& task) {
  if (task.answer.empty()) return "42";
  const auto is_math = [&](const RewardPart& part) {
    return part.settings.type == "math" && part.applies_to(task.source);
  };
  return (std::ranges::any_of(reward.parts, is_math) ? "Answer: " : "") + task.answer;
}

/// Makes each sample an episode of one turn, so that the reward gets what it will in the run.
void play_episodes(const Plan& plan, const Dialogue& dialogue, std::vector<Group>& groups) {
  std::counting_semaphore<> news(0);
  Toolbox toolbox(plan.tools, dialogue, plan.config.tools, [&] { news.release(); });
  for (auto& [task, samples] : groups) {
    for (Trajectory& sample : samples) {
      toolbox.submit({task, &sample - samples.data(), sample.tokens, Stop::length}, [&sample](Reply reply) {
        sample.messages = std::move(reply.messages);
        sample.notes = std::move(reply.notes);
        sample.reward = reply.reward;
      });
    }
  }
  while (toolbox.episodes() > 0) {
    news.acquire();
    const std::string failure = toolbox.take().failure;
    if (!failure.empty()) throw InputError("{}: in a trial of the tools, {}", plan.config.source, failure);
  }
}

std::string describe(const Trajectory& sample) {
  constexpr std::size_t shown_bytes = 40;
  const std::size_t hidden = sample.text.size() - std::min(sample.text.size(), shown_bytes);
  return fmt::format("\"{}{}\" scores {}", hidden > 0 ? "..." : "", excerpt(sample.text.substr(hidden)),
                     std::isfinite(sample.reward) ? fmt::format("{:.4g}", sample.reward) : "nothing");
}

}  // namespace

std::string show_prompt(const Plan& plan) {
  constexpr std::size_t most_tokens = 400;
  const std::vector<Task> tasks = first_tasks(plan);
  if (tasks.empty()) return "prompt  none, since the run has no step";
  const std::span ids(tasks.front().prompt);
  const auto quoted = [&](auto part) { return to_text(plan.model.tokenizer.decode(part, false)); };
  return fmt::format("prompt  row {}, {} tokens: {}", tasks.front().row, ids.size(),
                     ids.size() <= most_tokens
                         ? quoted(ids)
                         : quoted(ids.first(most_tokens / 2)) + " ... " + quoted(ids.last(most_tokens / 2)));
}

std::string try_reward(const Plan& plan) {
  const Tokenizer& tokenizer = plan.model.tokenizer;
  std::vector<Group> groups;
  for (Task& task : first_tasks(plan)) {
    std::vector<Trajectory> samples{{.text = good_text(plan.reward, task)}, {.text = std::string(shrug)}};
    for (Trajectory& sample : samples) sample.tokens = tokenizer.encode(sample.text, false);
    groups.push_back({std::move(task), std::move(samples)});
  }
  if (const auto& dialogue = plan.dialogue) play_episodes(plan, *dialogue, groups);
  // Someone is waiting for the result, and a failure that would pass is worth knowing of too.
  Reward reward = plan.reward;
  for (RewardPart& part : reward.parts) part.settings.retries = std::min<std::int64_t>(1, part.settings.retries);
  auto [scored, events, failure] = score_now(
      reward, reward_config(plan), [&](auto ids, bool skip_special) { return tokenizer.decode(ids, skip_special); },
      std::move(groups));
  if (!failure.empty()) throw InputError("{}: in a trial of the reward, {}", plan.config.source, failure);
  if (const auto late = std::ranges::find(events, "timeout", &Event::name); late != events.end()) {
    const auto output = std::ranges::find(events, "output", &Event::name);
    throw InputError(
        R"({}: in a trial of the reward, {}. Raise reward.timeout_seconds. A program has to repeat each "id", and to )"
        "flush each line{}",
        plan.config.source, late->detail, output != events.end() ? ". It printed " + excerpt(output->detail) : "");
  }

  std::string text;
  const auto add = [&](const std::string& line) { text += (text.empty() ? "reward  " : "\n        ") + line; };
  for (const RewardPart& part : reward.parts) {
    const double weight = part.settings.weight;
    add(fmt::format("{}{}: {}", weight == 1 ? "" : fmt::format("{} x ", weight), part.settings.name, part.description));
  }
  if (text.empty()) add("the task's own");
  std::ranges::sort(scored, {}, [](const Group& group) { return group.task.id; });
  for (const auto& [task, samples] : scored) {
    add(fmt::format("row {}{}: {}, and {}", task.row, task.source.empty() ? "" : " of " + excerpt(task.source),
                    describe(samples[0]), describe(samples[1])));
  }
  return text;
}

}  // namespace troupe
