#pragma once

#include <memory>
#include <mutex>
#include <unordered_map>

#include <troupe/models/forest.hpp>
#include <troupe/models/pass.hpp>
#include <troupe/models/recordings.hpp>

namespace troupe {

/// The products that samplers have computed with one version of the weights, so that a trainer with the same weights
/// need not compute them again: the output of each `linear` but the experts', and the logits. It is for the CPU.
///
/// A row is found by the tokens that lead to it, so it does not matter how a trainer packs them. Any thread may use it.
class Recording {
 public:
  /// A node stands for a sequence of tokens. `root` is the empty sequence, and `unknown` is one that is not known.
  static constexpr std::int32_t root = 0, unknown = -1;

  /// Where the rows and the outputs of a pass lie in the recording, or `unknown`.
  struct Places {
    std::vector<std::int32_t> rows, outputs;
  };

  /// It takes up memory only as it fills.
  Recording(const ModelSpec& spec, RecordingSize size);

  /// Returns the node of a token that follows `parent`. It is `unknown` if that is, or if the recording is full.
  std::int32_t node_after(std::int32_t parent, std::int64_t token);
  /// Makes room for a pass whose rows are these nodes.
  Places reserve(std::span<const std::int32_t> nodes, std::span<const std::int64_t> outputs);
  /// Returns the hook that stores the pass at `places`. `places` must outlive it.
  LinearHook recorder(const Places& places);
  /// Lets trainers find what a recorded pass has stored, once it has ended.
  void commit(std::span<const std::int32_t> nodes, std::span<const std::int64_t> outputs, const Places& places);

  Places find(const Forest& forest, std::span<const std::int64_t> outputs) const;
  /// Returns the hook that takes what it can from the recording, and computes the other rows. `places` must
  /// outlive it.
  LinearHook player(const Places& places) const;

 private:
  struct Node {
    std::int32_t row = unknown, output = unknown;
  };

  static std::uint64_t key_of(std::int32_t parent, std::int64_t token);

  RecordingSize size_, used_;
  mutable std::mutex mutex_;
  /// Both are by parameter. A matrix has no values until a sampler has multiplied by it.
  std::vector<bool> is_by_output_;
  Tensors values_;
  std::vector<Node> nodes_{1};
  std::unordered_map<std::uint64_t, std::int32_t> children_;
};

}  // namespace troupe
