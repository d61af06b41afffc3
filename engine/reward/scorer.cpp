#include <algorithm>
#include <cmath>
#include <condition_variable>
#include <utility>

#include <troupe/engine/config/run_config.hpp>
#include <troupe/engine/reward/scorer.hpp>
#include <troupe/engine/reward/streak.hpp>
#include <troupe/io/calls/call.hpp>

namespace troupe {
namespace {

std::string name_row(const Task& task) { return fmt::format("{}row {}", task.held_out ? "held-out " : "", task.row); }

}  // namespace

Scorer::Scorer(const Reward& reward, const RunConfig& config, const PromptText& prompt_text, std::function<void()> wake)
    : reward_(reward), inbox_(std::move(wake)) {
  if (reward.score) {
    reward_.parts = {{.settings = {.weight = 1, .keep_special_tokens = config.reward.keep_special_tokens},
                      .function = reward.score}};
    // Threads have to be asked for, and the workers of a reward that it replaces do not count.
    if (config.reward.type.empty() && config.reward.parts.text.empty()) {
      reward_.parts.front().settings.workers = config.reward.workers;
    }
  }
  std::int64_t first_rank = 0;
  for (const RewardPart& part : reward_.parts) {
    const std::string label = reward_.parts.size() > 1 ? part.settings.name + ": " : "";
    const auto notify = inbox_.listener("reward", first_rank, label);
    if (!part.role.empty()) {
      graders_.push_back(model_grader(part));
    } else {
      graders_.push_back(part.function ? function_grader(part) : outside_grader(part, config, prompt_text, notify));
    }
    first_rank += processes_of(part);
  }
}

void Scorer::submit(Group group) {
  const Task& task = group.task;
  if (const std::string objection = reward_.objection(task.source, task.answer); !objection.empty()) {
    return inbox_.fail(fmt::format("{} could not be scored: {}", name_row(task), objection));
  }
  const std::int64_t ticket = next_ticket_++;
  Open& open = open_[ticket];
  // The reward never sees a sample that has its score, or has been left out, already.
  for (std::size_t index = group.samples.size(); index-- > 0;) {
    if (!group.samples[index].is_scored) continue;
    open.set_aside.emplace(index, std::move(group.samples[index])).first->second.notes = {};
    group.samples.erase(group.samples.begin() + static_cast<std::ptrdiff_t>(index));
  }
  open.group = std::make_shared<Group>(std::move(group));
  if (open.group->samples.empty()) return inbox_.deliver({ticket, 0, {}});
  open.scores.resize(graders_.size());
  for (std::size_t part = 0; part < graders_.size(); ++part) {
    if (!reward_.parts[part].applies_to(open.group->task.source)) continue;
    open.scores[part].resize(open.group->samples.size());
    open.missing += open.group->samples.size();
    graders_[part]->score(
        open.group, [this, ticket, part](Verdict verdict) { inbox_.deliver({ticket, part, std::move(verdict)}); });
  }
}

Scorer::News Scorer::take() {
  auto inbox = inbox_.take();
  News news{.events = std::move(inbox.events), .failure = std::move(inbox.failure)};
  for (Delivery& delivery : inbox.deliveries) record(std::move(delivery), news);
  return news;
}

void Scorer::record(Delivery delivery, News& news) {
  auto& [ticket, part, verdict] = delivery;
  Open& open = open_.at(ticket);
  if (!verdict.problem.empty()) {
    if (!news.failure.empty()) return;
    const RewardPart& culprit = reward_.parts[part];
    const std::string by = culprit.function && graders_.size() == 1 ? "" : " by " + to_text(culprit.settings.name);
    const char gap = verdict.problem.find('\n') == std::string::npos ? ' ' : '\n';
    news.failure = fmt::format("{} could not be scored{}:{}{}", name_row(open.group->task), by, gap, verdict.problem);
    return;
  }
  for (const Score& score : verdict.scores) {
    // Once it has given a number, it is taken to decline the other samples on purpose.
    std::int64_t& declined = declined_[part];
    declined = declined < 0 || std::isfinite(score.value) || score.timed_out ? -1 : declined + 1;
    if (declined != FailureStreak::limit || graders_.size() == 1) continue;
    news.events.push_back(
        {.name = "warning",
         .role = "reward",
         .detail = fmt::format("the part {} has given no number for any of {} samples, and so adds nothing",
                               to_text(reward_.parts[part].settings.name), declined)});
  }
  if (!verdict.scores.empty()) std::ranges::move(verdict.scores, &open.scores[part][verdict.first]);
  open.missing -= verdict.scores.size();
  if (open.missing > 0) return;
  for (std::size_t index = 0; index < open.group->samples.size(); ++index) sum(open, index);
  std::vector<Trajectory>& samples = news.scored.emplace_back(std::move(*open.group)).samples;
  for (auto& [index, sample] : open.set_aside)
    samples.insert(samples.begin() + static_cast<std::ptrdiff_t>(index), std::move(sample));
  open_.erase(ticket);
}

// Adds in the order of the parts, whichever finished first, so that a run repeats.
void Scorer::sum(const Open& open, std::size_t index) const {
  Trajectory& sample = open.group->samples[index];
  const bool several = graders_.size() > 1;
  sample.notes = {};
  double total = sample.reward;
  bool scored = false, timed_out = false, incomplete = false;
  for (std::size_t part = 0; part < graders_.size(); ++part) {
    if (open.scores[part].empty()) continue;
    const RewardConfig& settings = reward_.parts[part].settings;
    const Score& score = open.scores[part][index];
    const double value = score.timed_out ? settings.timeout_score.value_or(score.value) : score.value;
    timed_out = timed_out || score.timed_out;
    // A part that declines is left out of the sum, but one that is late would have had something to add.
    incomplete = incomplete || (score.timed_out && !settings.timeout_score);
    if (std::isfinite(value)) {
      scored = true;
      total += settings.weight * value;
      if (several) sample.details.push_back({settings.name, value});
    }
    for (const auto& [name, figure] : score.details) {
      sample.details.push_back({several ? fmt::format("{}/{}", settings.name, name) : name, figure});
    }
  }
  if (timed_out) sample.details.push_back({std::string(timed_out_detail), 1});
  sample.reward = scored && !incomplete ? total : Score().value;
}

Scorer::News score_now(const Reward& reward, const RunConfig& config, const PromptText& prompt_text,
                       std::vector<Group> groups) {
  std::mutex mutex;
  std::condition_variable changed;
  bool woken = false;
  Scorer scorer(reward, config, prompt_text, [&] {
    const std::scoped_lock lock(mutex);
    woken = true;
    changed.notify_one();
  });
  for (Group& group : groups) scorer.submit(std::move(group));
  Scorer::News all;
  while (all.scored.size() < groups.size() && all.failure.empty()) {
    std::unique_lock lock(mutex);
    changed.wait(lock, [&] { return std::exchange(woken, false); });
    lock.unlock();
    Scorer::News news = scorer.take();
    std::ranges::move(news.scored, std::back_inserter(all.scored));
    std::ranges::move(news.events, std::back_inserter(all.events));
    all.failure = std::move(news.failure);
  }
  return all;
}

}  // namespace troupe
