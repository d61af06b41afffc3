#pragma once

#include <memory>

#include <troupe/models/decoder.hpp>
#include <troupe/models/forest.hpp>
#include <troupe/models/over_ranks.hpp>

namespace troupe {

/// The Decoder's pass over a forest, up to the head. Context-parallel ranks each compute a consecutive share of its
/// rows, and each scores a consecutive share of its outputs.
class ForestPass {
 public:
  /// The hidden states of the rows `outputs` are wanted. All other arguments must outlive the pass.
  ForestPass(const Parameters& parameters, const Forest& forest, std::span<const std::int64_t> outputs,
             const PassOptions& options);
  ForestPass(const ForestPass&) = delete;
  ForestPass& operator=(const ForestPass&) = delete;
  ~ForestPass() = default;

  /// Returns the hidden states of this rank's outputs, which may be none.
  at::Tensor forward();
  /// Ends the pass, as Decoder::finish() does.
  void finish(at::Tensor dhidden);

  bool is_split() const { return cp_rank_.count > 1; }
  /// This rank's outputs start with this one.
  std::int64_t first() const { return cp_rank_.first(outputs_); }
  /// Returns this rank's share of a vector that has an entry for each output.
  at::Tensor own_part(const at::Tensor& all) const { return all.narrow(0, first(), cp_rank_.length(outputs_)); }
  /// Returns the whole of a vector with an entry for each output, from each rank's share of it.
  at::Tensor gather(const at::Tensor& own) const;

 private:
  /// Plans the way of the hidden states from the ranks that compute them to those that score them. Returns the rows of
  /// this rank that they start from.
  std::vector<std::int64_t> plan_handover(std::span<const std::int64_t> outputs, std::int64_t rows_each);

  const Parameters& parameters_;
  const PassOptions& options_;
  Cut cp_rank_;
  std::int64_t outputs_;
  /// If need be, the last segment pads the rows, so that each rank has as many.
  std::vector<Segment> segments_;
  /// These are this rank's rows without padding, and any routes that they replay.
  std::int64_t rows_ = 0;
  Forest::Routes routes_;
  /// Whether the last layer computes the first row only so that it has one.
  bool is_first_row_spare_ = false;
  DeviceInput input_;
  std::unique_ptr<Sequences> sequences_;
  std::unique_ptr<Decoder> decoder_;
  RowCounts handover_;
  at::Tensor arrival_order_;
  BackwardGraph handover_graph_;
};

}  // namespace troupe
