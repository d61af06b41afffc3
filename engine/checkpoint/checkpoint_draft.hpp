#pragma once

#include <troupe/engine/checkpoint/checkpoint.hpp>
#include <troupe/io/partial_folder.hpp>

namespace troupe {

/// A checkpoint whose tensors are still arriving: the trained weights, with tied ones once, the optimizer's moments,
/// and any older versions.
class CheckpointDraft {
 public:
  CheckpointDraft(const RunConfig& config, CheckpointState state, const ModelSpec& spec, const Provenance& provenance);

  /// Threads may store different pieces at once.
  void store(const TensorInfo& tensor, std::size_t offset, std::span<const std::byte> bytes) const;
  /// Whether it needs the model that the run began with, since the checkpoint before has none that is sound.
  bool needs_base() const { return base_.has_value(); }
  void store_base(const TensorInfo& tensor, std::size_t offset, std::span<const std::byte> bytes) const;
  /// Returns the older versions that it still needs. It has copied those that were on the disk already.
  const std::vector<std::int64_t>& missing_versions() const { return missing_versions_; }
  /// Starts the file of an older version, in the types in which its tensors arrive. store_older() then fills it.
  void begin_older(std::int64_t version, std::span<const TensorInfo> arriving);
  void store_older(const TensorInfo& tensor, std::size_t offset, std::span<const std::byte> bytes) const;
  /// Syncs and seals it, gives it its name, and only then prunes the others.
  void commit(const std::vector<std::int64_t>& spared = {});

 private:
  fs::path run_folder_;
  std::int64_t keep_;
  PartialFolder folder_;
  std::vector<TensorInfo> trained_;
  std::vector<std::int64_t> missing_versions_;
  Checksums known_;
  std::optional<SafetensorsWriter> base_;
  /// These are the critic's weights and its moments.
  std::vector<SafetensorsWriter> critic_files_;
  /// These are the files of the weights, of the moments, and then of the older versions.
  std::vector<SafetensorsWriter> files_;
};

}  // namespace troupe
