#include <algorithm>

#include <troupe/engine/config/run_file.hpp>
#include <troupe/engine/schedule/ledger.hpp>

namespace troupe {
namespace {

constexpr int max_tries = 3;

std::string describe(const Request& request, std::size_t worker) {
  return fmt::format("{} row {} of step {} (rollout worker {})", request.held_out ? "held-out" : "training",
                     request.row, request.step, worker);
}

}  // namespace

Position end_of_run(const RunConfig& config, std::int64_t dataset_size, Position start) {
  const std::int64_t per_step = config.trainer.prompts_per_step;
  if (const auto epochs = config.trainer.epochs) {
    const std::int64_t owed = std::max<std::int64_t>(0, *epochs * dataset_size - start.prompts);
    return {start.step + (owed + per_step - 1) / per_step, start.prompts + owed};
  }
  const std::int64_t steps = std::max(start.step, config.trainer.steps.value_or(0));
  return {steps, start.prompts + (steps - start.step) * per_step};
}

Ledger::Ledger(const RunConfig& config, const Dataset& data, Position start)
    : config_(config),
      data_(data),
      position_(start),
      end_(end_of_run(config, std::ssize(data.prompts), start)),
      admitted_(start),
      published_(start.step) {
  ensure(!data.prompts.empty(), "there are prompts to train on");
  for (std::int64_t worker = 0; worker < config.rollout.workers; ++worker) add_worker(worker);
}

const Prompt& Ledger::prompt_at(std::int64_t index) {
  const std::int64_t size = std::ssize(data_.prompts);
  if (!config_.data.shuffle) return data_.prompts[index % size];
  if (order_epoch_ != index / size) {
    order_epoch_ = index / size;
    order_ = shuffled(size, config_.run.seed, order_epoch_);
  }
  return data_.prompts[order_[index % size]];
}

Ledger::Assignment Ledger::issue(std::int64_t place, double now, std::optional<std::size_t> avoid) {
  Entry& entry = entries_.at(place);
  entry.worker = std::ranges::min_element(load_, {}, [&](const auto& worker) {
                   return std::pair(worker.first == avoid, worker.second);
                 })->first;
  ++load_[entry.worker];
  ++entry.tries;
  entry.issued = now;
  entry.group.request.id = next_id_++;
  place_of_id_[entry.group.request.id] = place;
  return {entry.worker, entry.group.request};
}

std::vector<Ledger::Assignment> Ledger::admit(double now) {
  const std::int64_t staleness = staleness_in_use(config_);
  std::vector<Assignment> assignments;
  while (admitted_.step < std::min(end_.step, published_ + 1 + staleness)) {
    const std::int64_t step = ++admitted_.step;
    const std::int64_t until = std::min(end_.prompts, admitted_.prompts + config_.trainer.prompts_per_step);
    for (; admitted_.prompts < until; ++admitted_.prompts) {
      const Prompt& prompt = prompt_at(admitted_.prompts);
      entries_[admitted_.prompts].group.request = {.step = step,
                                                   .epoch = admitted_.prompts / std::ssize(data_.prompts),
                                                   .row = prompt.row,
                                                   .min_version = std::max<std::int64_t>(0, step - 1 - staleness),
                                                   .samples = config_.algorithm.group_size,
                                                   .temperature = config_.rollout.temperature,
                                                   .prompt = prompt.ids,
                                                   .answer = prompt.answer};
      assignments.push_back(issue(admitted_.prompts, now));
    }
  }
  return assignments;
}

std::vector<Ledger::Assignment> Ledger::admit_held_out(const Dataset& held_out, double now) {
  std::vector<Assignment> assignments;
  for (const Prompt& prompt : held_out.prompts) {
    // Epoch -1 gives them random numbers of their own, the same at every version.
    entries_[next_held_out_].group.request = {.held_out = true,
                                              .step = position_.step,
                                              .epoch = -1,
                                              .row = prompt.row,
                                              .min_version = position_.step,
                                              .samples = config_.validation.samples,
                                              .temperature = config_.validation.temperature,
                                              .prompt = prompt.ids,
                                              .answer = prompt.answer};
    assignments.push_back(issue(next_held_out_--, now));
  }
  return assignments;
}

void Ledger::scored(Group group) {
  const auto place = place_of_id_.extract(group.request.id);
  if (place.empty()) return;
  for (const Sample& sample : group.samples) {
    ensure(sample.versions.front() >= group.request.min_version, "no token is staler than the bound");
  }
  Entry& entry = entries_.at(place.mapped());
  --load_[entry.worker];
  entry.group = std::move(group);
  entry.state = State::scored;
}

std::vector<Ledger::Assignment> Ledger::remove_worker(std::size_t worker, double now) {
  load_.erase(worker);
  std::vector<Assignment> assignments;
  for (auto& [place, entry] : entries_) {
    if (entry.state != State::sampling || entry.worker != worker) continue;
    place_of_id_.erase(entry.group.request.id);
    // It has missed no deadline.
    --entry.tries;
    assignments.push_back(issue(place, now));
  }
  return assignments;
}

std::optional<Batch> Ledger::next_batch() {
  if (config_.cluster.colocate && !place_of_id_.empty()) return std::nullopt;
  Batch batch{.step = position_.step + 1, .last = true};
  for (auto it = entries_.lower_bound(0); it != entries_.end() && it->second.group.request.step == batch.step; ++it) {
    Entry& entry = it->second;
    if (entry.state == State::sampling) batch.last = false;
    if (entry.state != State::scored) continue;
    entry.state = State::training;
    batch.groups.push_back(entry.group);
  }
  if (batch.groups.empty()) return std::nullopt;
  return batch;
}

std::vector<Group> Ledger::finish_step(bool published, double now) {
  ++position_.step;
  if (published) published_ = position_.step;
  step_started_ = now;
  std::vector<Group> groups;
  for (auto it = entries_.lower_bound(0); it != entries_.end() && it->second.group.request.step == position_.step;) {
    ensure(it->second.state == State::training, "a step ends after all its groups");
    groups.push_back(std::move(it->second.group));
    it = entries_.erase(it);
  }
  position_.prompts += std::ssize(groups);
  return groups;
}

bool Ledger::awaits_held_out() const { return !entries_.empty() && entries_.begin()->first < 0; }

std::optional<std::vector<Group>> Ledger::finish_held_out() {
  if (!awaits_held_out()) return std::nullopt;
  const auto oldest = std::make_reverse_iterator(entries_.lower_bound(0));
  const auto end = std::find_if(oldest, entries_.rend(), [&](const auto& entry) {
    return entry.second.state == State::sampling ||
           entry.second.group.request.step != oldest->second.group.request.step;
  });
  if (end != entries_.rend() && end->second.group.request.step == oldest->second.group.request.step)
    return std::nullopt;
  std::vector<Group> groups;
  for (auto it = oldest; it != end; ++it) groups.push_back(std::move(it->second.group));
  entries_.erase(end.base(), oldest.base());
  return groups;
}

bool Ledger::is_awaited(const Request& request) const {
  return config_.cluster.colocate || request.step <= position_.step + 1;
}

std::vector<Ledger::Reissue> Ledger::reissue_overdue(double now) {
  std::vector<Reissue> reissues;
  // Held-out prompts go first, however many they are, so a step that waits behind them is not late.
  if (awaits_held_out()) step_started_ = now;
  for (auto& [place, entry] : entries_) {
    const Request& request = entry.group.request;
    if (place < 0 || !is_awaited(request) || entry.state != State::sampling ||
        now - std::max(entry.issued, step_started_) < config_.rollout.deadline_seconds) {
      continue;
    }
    if (entry.tries == max_tries) {
      throw Error("{} missed its deadline {} times. If the run is only slow, raise rollout.deadline_seconds",
                  describe(request, entry.worker), max_tries);
    }
    const std::size_t old_worker = entry.worker;
    const std::int64_t old_id = request.id;
    place_of_id_.erase(old_id);
    --load_[old_worker];
    reissues.push_back({old_worker, old_id, issue(place, now, old_worker)});
  }
  return reissues;
}

std::string Ledger::waiting_for() const {
  for (const auto& [place, entry] : entries_) {
    if (entry.state == State::sampling && is_awaited(entry.group.request)) {
      return "the samples or rewards of " + describe(entry.group.request, entry.worker);
    }
  }
  return fmt::format("the trainer to finish step {}", position_.step + 1);
}

}  // namespace troupe
