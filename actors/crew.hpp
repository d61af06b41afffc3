#pragma once

#include <map>

#include <troupe/actors/messages.hpp>

namespace troupe {

/// The trainers and rollout workers that have joined the coordinator, and how far they have come.
class Crew {
 public:
  /// `config` must outlive it.
  explicit Crew(const RunConfig& config) : config_(config) {}

  /// A rollout worker beyond those of the config. The run does not depend on it.
  bool is_extra(const std::string& role, std::int64_t rank) const {
    return role == "rollout" && rank >= config_.rollout.workers;
  }

  void add(const Joined& joined, const caf::actor& handle) {
    if (joined.role == "rollout") {
      rollouts_[joined.rank] = caf::actor_cast<RolloutActor>(handle);
    } else {
      trainers_[joined.rank] = caf::actor_cast<TrainerActor>(handle);
    }
  }

  /// Of a role that is not extra.
  void count(const Ready& ready) { ++(ready.role == "rollout" ? ready_rollouts_ : ready_trainers_); }
  /// False if it had left already.
  bool remove_rollout(std::int64_t rank) { return rollouts_.erase(rank) > 0; }

  bool has_rollout(std::int64_t rank) const { return rollouts_.contains(rank); }
  bool has_all_trainers() const { return std::ssize(trainers_) == config_.trainer.ranks; }
  bool has_all() const { return has_all_trainers() && std::ssize(rollouts_) >= config_.rollout.workers; }
  bool all_trainers_loaded() const { return ready_trainers_ == config_.trainer.ranks; }
  /// The trainers may still be loading then.
  bool can_begin() const { return has_all_trainers() && ready_rollouts_ == config_.rollout.workers; }

  const RolloutActor& rollout(std::size_t rank) const { return rollouts_.at(static_cast<std::int64_t>(rank)); }
  const std::map<std::int64_t, TrainerActor>& trainers() const { return trainers_; }

 private:
  const RunConfig& config_;
  std::map<std::int64_t, RolloutActor> rollouts_;
  std::map<std::int64_t, TrainerActor> trainers_;
  std::int64_t ready_rollouts_ = 0, ready_trainers_ = 0;
};

}  // namespace troupe
