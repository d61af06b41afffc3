#pragma once

#include <troupe/engine/run/checkpoint.hpp>
#include <troupe/io/partial_folder.hpp>

namespace troupe {

/// A checkpoint whose tensors are still arriving: the trained weights, with tied ones once, the optimizer's moments,
/// and any older versions.
class CheckpointDraft {
 public:
  CheckpointDraft(const RunConfig& config, const CheckpointState& state, const ModelSpec& spec,
                  const Provenance& provenance);

  /// Threads may store different pieces at once.
  void store(const TensorInfo& tensor, std::size_t offset, std::span<const std::byte> bytes) const;
  /// `index` is among the state's older versions.
  void store_older(std::size_t index, const TensorInfo& tensor, std::size_t offset,
                   std::span<const std::byte> bytes) const;
  /// Syncs and seals it, gives it its name, and only then prunes the others. Throws Error after that if its base folder
  /// is damaged beyond mending.
  void commit(const std::vector<std::int64_t>& spared = {});

 private:
  fs::path run_folder_;
  std::int64_t keep_;
  PartialFolder folder_;
  std::string older_dtype_;
  Checksums known_;
  bool base_is_damaged_ = false;
  /// The weights', the moments', then those of the older versions.
  std::vector<SafetensorsWriter> files_;
};

}  // namespace troupe
