#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include <troupe/io/formats/safetensors.hpp>

namespace troupe {

class Snapshot;
class Weights;

/// Where a receiver's tensors go. Threads call its functions at once, for different pieces. Nobody else touches the
/// tensors during a transfer, and only a transfer changes them while another receiver may still want that version.
struct Sink {
  std::function<void(const TensorInfo& tensor, std::size_t offset, std::span<const std::byte> bytes)> store;
  /// Gives back what was stored. A sink that has this relays it to other receivers, without a copy of its own.
  std::function<void(const TensorInfo& tensor, std::size_t offset, std::span<std::byte> out)> read;
  /// A sink that does not know its tensors has this called before the first piece of each version.
  std::function<void(std::span<const TensorInfo> tensors)> prepare;
  /// It reads the version that the receiver has already, which changes are applied to.
  std::function<void(const TensorInfo& tensor, std::size_t offset, std::span<std::byte> out)> read_base;
  /// If it is set, only the windows that it is true for are read.
  std::function<bool(const TensorInfo& tensor)> wants;
  /// This is the snapshot that is relayed from the sink now.
  std::weak_ptr<Snapshot> relayed;
};

/// `owner` keeps the weights alive, should their role end in mid-transfer.
std::shared_ptr<Sink> sink_for(const std::vector<Weights*>& targets, const std::shared_ptr<void>& owner);

/// Returns `tensors`, changed so that they keep `owner` alive.
TensorSources owned_by(const std::shared_ptr<void>& owner, TensorSources tensors);

}  // namespace troupe
