#pragma once

#include <map>
#include <optional>

#include <troupe/engine/checkpoint/held_out_score.hpp>
#include <troupe/engine/sources/dataset.hpp>
#include <troupe/engine/trajectory/records.hpp>

namespace troupe {

/// The passes over the held-out prompts that have begun and not ended, and the best version so far. A pass ends when
/// all its groups are back. Under `sft` the trainers then measure its loss first.
class HeldOutPasses {
 public:
  struct Past {
    /// This is the last version that has had a pass.
    std::int64_t version = -1;
    BestVersion best;
    /// These versions are still to be scored, but cannot become the best, since they have no checkpoint.
    std::vector<std::int64_t> unsaved;
  };

  /// `config` and `data` must outlive it.
  HeldOutPasses(const RunConfig& config, const Dataset& data, Past past, bool has_reward)
      : config_(config), data_(data), past_(std::move(past)), has_reward_(has_reward) {}

  bool has_prompts() const { return data_.size() > 0; }
  /// Whether that version is scored in mid-run.
  bool is_due(std::int64_t version) const;
  /// Begins the pass of this version and returns its groups, unless it has had one.
  std::vector<Group> begin(std::int64_t version);
  void add(Group group);

  /// Under `sft`, returns the rows of a pass that are all back, once.
  std::optional<Batch> next_batch();
  void measured(const StepReport& report);

  /// Ends the oldest pass, if that is complete.
  std::optional<HeldOutRecord> finish();

  bool empty() const { return passes_.empty(); }
  std::vector<std::int64_t> versions() const;
  std::int64_t best_version() const { return past_.best.step; }

 private:
  struct Pass {
    std::size_t size = 0;
    /// The key is the row.
    std::map<std::int64_t, Group> groups;
    bool is_with_trainers = false;
    std::optional<double> loss;
  };

  const RunConfig& config_;
  const Dataset& data_;
  Past past_;
  bool has_reward_;
  std::int64_t next_index_ = -1;
  std::map<std::int64_t, Pass> passes_;
};

}  // namespace troupe
