#include <algorithm>
#include <cmath>
#include <deque>
#include <semaphore>
#include <set>

#include <troupe/engine/plan/reward_trial.hpp>
#include <troupe/engine/reward/scorer.hpp>
#include <troupe/engine/schedule/ledger.hpp>
#include <troupe/engine/sources/task_feed.hpp>
#include <troupe/engine/tools/toolbox.hpp>
#include <troupe/io/calls/call.hpp>

namespace troupe {
namespace {

constexpr std::size_t max_rows = 8;
constexpr std::string_view shrug = "I do not know.";

/// Returns the first group of each data source, among the rows that a run starts with.
std::vector<Group> first_groups(const Plan& plan) {
  std::vector<Group> groups;
  if (plan.train.size() == 0) return groups;
  // Which rows a program's source picks is not known yet.
  TaskFeed feed(plan.config, plan.train, std::nullopt, {});
  for (Task& task : Ledger(plan.config, plan.train.size(), {}).admit()) feed.ask(std::move(task));
  std::set<std::string> sources;
  for (Group& group : feed.take()) {
    if (groups.size() < max_rows && sources.insert(group.task.source).second) groups.push_back(std::move(group));
  }
  return groups;
}

/// Returns the row's own answer, marked if the maths checker is to find it.
std::string good_text(const Reward& reward, const Task& task) {
  if (task.answer.empty()) return "42";
  const auto is_math = [&](const RewardPart& part) {
    return part.settings.type == "math" && part.applies_to(task.source);
  };
  return (std::ranges::any_of(reward.parts, is_math) ? "Answer: " : "") + task.answer;
}

/// Makes each sample an episode of one turn, so that the reward gets what it will in the run.
std::vector<Group> play_episodes(const Plan& plan, const Dialogue& dialogue, const std::vector<Group>& groups) {
  std::deque<std::variant<Task, Generate, Forget, Cancel>> orders;
  Episodes episodes(INT64_MAX, 0, [&](std::int64_t /*rank*/, auto order) { orders.push_back(std::move(order)); });
  std::counting_semaphore<> news(0);
  Toolbox toolbox({plan.tools, dialogue, plan.config, plan.prompt_limit}, episodes, [&] { news.release(); });
  std::map<std::int64_t, const Group*> given;
  for (const Group& group : groups) episodes.assign({(given[group.task.id] = &group)->task});
  std::vector<Group> played;
  while (played.size() < groups.size()) {
    if (orders.empty()) news.acquire();
    const auto [events, failure] = toolbox.take();
    const auto warning = std::ranges::find(events, "warning", &Event::name);
    if (!failure.empty() || warning != events.end())
      throw InputError("{}: in a trial of the tools, {}", plan.config.source,
                       failure.empty() ? warning->detail : failure);
    for (const auto& order : std::exchange(orders, {})) {
      if (const auto* task = std::get_if<Task>(&order)) episodes.receive(Hosting{task->id});
      if (const auto* cancel = std::get_if<Cancel>(&order)) episodes.receive(Hosting{cancel->task, /*has_ended=*/true});
      if (const auto* call = std::get_if<Generate>(&order))
        episodes.receive(Generated{call->call, given.at(call->task)->samples.at(episodes.sample_of(call->episode))});
    }
    while (const auto episode = episodes.start_next()) toolbox.play(*episode);
    std::ranges::move(episodes.take_finished(), std::back_inserter(played));
  }
  return played;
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
  const std::vector<Group> groups = first_groups(plan);
  if (groups.empty())
    return plan.picks ? "prompt  none, until the source picks one" : "prompt  none, since the run has no step";
  if (plan.agent) return fmt::format("row     {}: {}", groups.front().task.row, excerpt(groups.front().task.fields));
  const auto show = [&](std::string_view label, std::span<const std::int32_t> ids) {
    const auto quoted = [&](auto part) { return to_text(plan.model.tokenizer.decode(part, false)); };
    return fmt::format("{} row {}, {} tokens: {}", label, groups.front().task.row, ids.size(),
                       ids.size() <= most_tokens
                           ? quoted(ids)
                           : quoted(ids.first(most_tokens / 2)) + " ... " + quoted(ids.last(most_tokens / 2)));
  };
  std::string text = show("prompt ", groups.front().task.prompt);
  for (const Trajectory& sample : groups.front().samples) {
    std::vector<std::int32_t> trained;
    for (std::size_t i = 0; i < sample.tokens.size(); ++i) {
      if (sample.loss_mask[i] != 0) trained.push_back(sample.tokens[i]);
    }
    text += '\n' + show("trained", trained);
  }
  return text;
}

std::string try_reward(const Plan& plan) {
  if (!plan.has_reward) return "reward  none";
  if (plan.agent && plan.needs_agents_score) return "reward  what the agent gives";
  const Tokenizer& tokenizer = plan.model.tokenizer;
  std::vector<Group> groups;
  for (auto& [task, given, dropped] : first_groups(plan)) {
    std::vector<Trajectory> samples{{.text = good_text(plan.reward, task)}, {.text = std::string(shrug)}};
    for (Trajectory& sample : samples) {
      sample.tokens = tokenizer.encode(sample.text, false);
      // A tokenizer need not know any letter of the text.
      if (sample.tokens.empty()) sample.tokens = {0};
      sample.logprobs.resize(sample.tokens.size());
      sample.versions.resize(sample.tokens.size());
      sample.stop = Stop::length;
      if (plan.agent) sample.messages = to_text(Json::array({{{"role", "assistant"}, {"content", sample.text}}}));
    }
    task.id = task.index;
    task.samples = std::ssize(samples);
    groups.push_back({std::move(task), std::move(samples)});
  }
  if (plan.dialogue && !plan.agent) groups = play_episodes(plan, *plan.dialogue, groups);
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
  if (plan.agent) add("what the agent gives, and for an episode that it gives nothing:");
  for (const RewardPart& part : reward.parts) {
    const double weight = part.settings.weight;
    add(fmt::format("{}{}: {}", weight == 1 ? "" : fmt::format("{} x ", weight), part.settings.name, part.description));
  }
  if (std::ranges::any_of(plan.config.composition.roles, &RoleSpec::gives_rewards))
    add("what the program's roles give");
  if (text.empty()) add("the task's own");
  // No model is loaded for a check.
  const auto models = std::ranges::count_if(reward.parts, [](const RewardPart& part) { return !part.role.empty(); });
  if (models > 0 && models == std::ssize(reward.parts)) return text;
  if (models > 0) add("without the reward models:");
  std::ranges::sort(scored, {}, [](const Group& group) { return group.task.id; });
  for (const auto& [task, samples, dropped] : scored) {
    add(fmt::format("row {}{}: {}, and {}", task.row, task.source.empty() ? "" : " of " + excerpt(task.source),
                    describe(samples[0]), describe(samples[1])));
  }
  const auto is_blind = [](const Group& group) {
    return !group.task.answer.empty() && group.samples[0].reward == group.samples[1].reward;
  };
  if (const auto blind = std::ranges::find_if(scored, is_blind); blind != scored.end() && models == 0) {
    text += fmt::format(
        "\nwarning: the reward gives row {}'s own answer and a wrong one the same score. Unless it asks for another "
        "form of answer, it teaches nothing. Check the reward and data.answer_field",
        blind->task.row);
  }
  for (const Event& event : events) {
    if (event.name == "warning") text += "\nwarning: " + event.detail;
  }
  return text;
}

}  // namespace troupe
