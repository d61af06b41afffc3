#pragma once

#include <map>
#include <set>
#include <vector>

#include <troupe/engine/config/run_config.hpp>
#include <troupe/engine/schedule/orders.hpp>

namespace troupe {

/// The trainers and rollout workers that have joined one coordinator, and how far they have come. Each call says
/// whether it has changed anything, which word from a process that was replaced never does.
class Membership {
 public:
  /// `config` must outlive it.
  explicit Membership(const RunConfig& config) : config_(config) {}

  bool add(const Joined& joined);
  bool count(const Ready& ready);
  bool remove_sampler(std::int64_t rank, std::int64_t incarnation);

  /// A rollout worker beyond those of the config. The run does not depend on it.
  bool is_extra(std::int64_t sampler) const { return sampler >= config_.rollout.workers; }
  std::vector<std::int64_t> samplers() const;
  bool has_all_trainers() const { return std::ssize(trainers_) == config_.trainer.ranks; }
  bool has_all() const { return has_all_trainers() && has_all_samplers(Stage::joined); }
  bool all_trainers_loaded() const { return std::ssize(loaded_trainers_) == config_.trainer.ranks; }
  /// The trainers may still be loading then.
  bool can_begin() const { return has_all_trainers() && has_all_samplers(Stage::ready); }

 private:
  enum class Stage : std::uint8_t { absent, joined, ready, gone };

  /// Moves a sampler on, and never back.
  bool raise(std::int64_t rank, std::int64_t incarnation, Stage stage);
  bool has_all_samplers(Stage at_least) const;

  const RunConfig& config_;
  std::set<std::int64_t> trainers_, loaded_trainers_;
  /// With the incarnation.
  std::map<std::int64_t, std::pair<std::int64_t, Stage>> samplers_;
};

}  // namespace troupe
