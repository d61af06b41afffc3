#pragma once

#include <cstdint>
#include <vector>

#include <troupe/engine/schedule/position.hpp>

namespace troupe {

/// Divides each step's groups among the trainer ranks, as they arrive, so that the ranks compute about as many tokens.
///
/// A group goes whole to the rank with the fewest. Those of a step's last batch are then split where that ends the
/// step sooner, although each part repeats the prompt. Groups that would give no gradient go to nobody.
class Dealer {
 public:
  explicit Dealer(std::size_t ranks) : tokens_(ranks) {}

  /// A batch for each rank, which may have no groups.
  std::vector<Batch> deal(Batch batch);

 private:
  /// Moves samples from the busiest rank to the idlest. False if that gains nothing.
  bool even_out(std::vector<Batch>& hands);

  /// Of each rank, in this step.
  std::vector<std::int64_t> tokens_;
  std::int64_t trainable_ = 0;
};

}  // namespace troupe
