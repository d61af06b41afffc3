#include <algorithm>
#include <cmath>
#include <ranges>

#include <troupe/engine/reward/outage_watch.hpp>
#include <troupe/engine/reward/rewards.hpp>
#include <troupe/io/calls/call.hpp>
#include <troupe/io/error.hpp>

namespace troupe {
namespace {

constexpr std::int64_t probe_id = -1;

bool timed_out(const Trajectory& sample) {
  return std::ranges::count(sample.details, timed_out_detail, &Figure::name) > 0;
}
bool has_score(const Trajectory& sample) { return !timed_out(sample) && !std::isnan(sample.reward); }

std::string cause_of(const Task& task, const Trajectory& sample) {
  return fmt::format(
      "row {} {}", task.row,
      timed_out(sample) ? "timed out. Mend the reward, or raise reward.timeout_seconds" : "got no number");
}

}  // namespace

void OutageWatch::remember(const Group& group) { entries_[group.task.id] = {group, next_number_++}; }

bool OutageWatch::holds_any() const {
  return std::ranges::any_of(std::views::values(entries_), [](const Entry& entry) { return entry.result.has_value(); });
}

OutageWatch::Orders OutageWatch::scored(Group group, double now) {
  const bool has_any =
      std::ranges::any_of(group.samples, [](const Trajectory& one) { return has_score(one) && !one.is_scored; });
  if (group.task.id == probe_id) return has_any ? probe_passed() : probe_failed(group, now);
  Entry& entry = entries_.at(group.task.id);
  // Its tools or its agent have left the reward nothing to score.
  const bool is_void = std::ranges::all_of(
      entry.group.samples, [](const Trajectory& one) { return std::isnan(one.reward) || one.is_scored; });
  if (!has_any && !is_void) {
    entry.result = std::move(group);
    return std::exchange(is_probing_, true) ? Orders() : probe();
  }
  if (has_any) last_scored_ = std::move(entry.group);
  Orders orders;
  pass_on(std::move(group), orders);
  return orders;
}

OutageWatch::Orders OutageWatch::probe() {
  const Entry* first = nullptr;
  for (auto& [id, entry] : entries_) {
    entry.precedes_probe = entry.result.has_value();
    if (first == nullptr && entry.precedes_probe) first = &entry;
  }
  ensure(first != nullptr, "a probe is for a group that is held back");
  Group group = last_scored_.value_or(first->group);
  group.task.id = probe_id;
  // A reward may go by the step.
  group.task.step = first->group.task.step;
  // A judge that caches its answers must not know it.
  const std::size_t spaces = 1 + probes_++ % 64;
  for (Trajectory& sample : group.samples) sample.text.append(spaces, ' ');
  probe_has_scored_ = last_scored_.has_value();
  return {.to_score = {std::move(group)}};
}

OutageWatch::Orders OutageWatch::probe_passed() {
  Orders orders;
  failed_probes_ = 0;
  for (auto next = entries_.begin(); next != entries_.end();) {
    Entry& entry = next++->second;
    if (!std::exchange(entry.precedes_probe, false)) continue;
    Group result = std::exchange(entry.result, std::nullopt).value_or(Group());
    if (std::exchange(entry.is_second_try, true)) {
      pass_on(std::move(result), orders);
    } else {
      orders.to_score.push_back(entry.group);
    }
  }
  is_probing_ = holds_any();
  if (is_probing_) orders.pause_seconds = 0;
  return orders;
}

OutageWatch::Orders OutageWatch::probe_failed(const Group& probe, double now) {
  if (!probe_has_scored_ && last_scored_) return {.pause_seconds = 0};
  if (failed_probes_ == 0) failing_since_ = now;
  std::int64_t held = 0;
  for (auto& [id, entry] : entries_) {
    entry.is_second_try = false;
    if (entry.precedes_probe && !entry.group.task.held_out) held += std::ssize(entry.group.samples);
  }
  if (failed_probes_ < options_.retries && now - failing_since_ < options_.max_seconds) {
    return {.pause_seconds = pause_before_retry(++failed_probes_)};
  }
  // Held-out groups use no prompt up, so they go on without scores. While no group has ever had a score, a few may all
  // be rows that the reward declines.
  if (held > 0 && (last_scored_ || streak_.length() + held >= FailureStreak::limit)) {
    return {.failure =
                fmt::format("{} gives no score, so the prompts that are left stay owed. At the last of {} tries, {}",
                            options_.name, failed_probes_ + 1, cause_of(probe.task, probe.samples.front()))};
  }
  for (auto& [id, entry] : entries_) entry.is_second_try = entry.precedes_probe;
  return probe_passed();
}

void OutageWatch::pass_on(Group group, Orders& orders) {
  const std::int64_t number = entries_.extract(group.task.id).mapped().number;
  for (const Trajectory& sample : group.samples) {
    if (group.task.held_out) break;
    if (sample.is_scored) continue;
    has_score(sample) ? streak_.succeeded(number) : streak_.failed(number, cause_of(group.task, sample));
  }
  if (streak_.length() >= FailureStreak::limit) {
    orders.failure =
        fmt::format("the last {} samples have no score. The first: {}", streak_.length(), streak_.first_cause());
  }
  orders.to_pass_on.push_back(std::move(group));
}

}  // namespace troupe
