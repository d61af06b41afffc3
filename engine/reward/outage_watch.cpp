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
// Until any group has had a score there is nothing to probe with. So many may then be taken for rows that are declined.
constexpr std::int64_t max_never_scored = 3;

bool timed_out(const Sample& sample) { return std::ranges::count(sample.details, timed_out_detail, &Figure::name) > 0; }
bool has_score(const Sample& sample) { return !timed_out(sample) && !std::isnan(sample.reward); }

std::string cause_of(const Request& request, const Sample& sample) {
  return fmt::format(
      "row {} {}", request.row,
      timed_out(sample) ? "timed out. Mend the reward, or raise reward.timeout_seconds" : "got no number");
}

}  // namespace

void OutageWatch::remember(const Group& group) {
  if (!group.request.held_out) entries_[group.request.id] = {group, next_number_++};
}

bool OutageWatch::holds_any() const {
  return std::ranges::any_of(std::views::values(entries_), [](const Entry& entry) { return entry.result.has_value(); });
}

OutageWatch::Orders OutageWatch::scored(Group group, double now) {
  if (group.request.held_out) return {.to_pass_on = {std::move(group)}};
  const bool has_any = std::ranges::any_of(group.samples, has_score);
  if (group.request.id == probe_id) return has_any ? probe_passed() : probe_failed(group, now);
  Entry& entry = entries_.at(group.request.id);
  // Its tools have left it without a reward already.
  const bool is_void =
      std::ranges::all_of(entry.group.samples, [](const Sample& one) { return std::isnan(one.reward); });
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
  group.request.id = probe_id;
  // A reward may go by the step.
  group.request.step = first->group.request.step;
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
  if (failed_probes_ == 0) failing_since_ = now;
  std::int64_t held = 0;
  for (auto& [id, entry] : entries_) {
    entry.is_second_try = false;
    held += entry.precedes_probe ? 1 : 0;
  }
  if (failed_probes_ < options_.retries && now - failing_since_ < options_.max_seconds) {
    return {.pause_seconds = pause_before_retry(++failed_probes_)};
  }
  if (last_scored_ || (never_scored_ += held) > max_never_scored) {
    return {.failure =
                fmt::format("{} gives no score, so the prompts that are left stay owed. At the last of {} tries, {}",
                            options_.name, failed_probes_ + 1, cause_of(probe.request, probe.samples.front()))};
  }
  for (auto& [id, entry] : entries_) entry.is_second_try = entry.precedes_probe;
  return probe_passed();
}

void OutageWatch::pass_on(Group group, Orders& orders) {
  const std::int64_t number = entries_.extract(group.request.id).mapped().number;
  for (const Sample& sample : group.samples) {
    has_score(sample) ? streak_.succeeded(number) : streak_.failed(number, cause_of(group.request, sample));
  }
  if (streak_.length() >= FailureStreak::limit) {
    orders.failure =
        fmt::format("the last {} samples have no score. The first: {}", streak_.length(), streak_.first_cause());
  }
  orders.to_pass_on.push_back(std::move(group));
}

}  // namespace troupe
