#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <troupe/engine/weights/manifest.hpp>
#include <troupe/io/memory.hpp>
#include <troupe/io/net/ucx.hpp>

namespace troupe {

class Weights;

/// Takes the tensors whose names are `prefix` and a name of these weights.
struct WeightTarget {
  std::string prefix;
  Weights* weights = nullptr;
};

/// Where a receiver's tensors go. Nobody else touches them during a transfer.
using WeightSink = std::vector<WeightTarget>;

/// What a transfer does with slices.
struct SliceConsumer {
  std::function<bool(const Slice&)> wants;
  std::function<void(const Slice&, std::span<const std::byte>)> store;
};

SliceConsumer consumer_for(const WeightSink& sink);

/// Pulls one version over UCX, a bucket at a time. Only bytes whose checksum holds reach the consumer.
class Transfer {
 public:
  /// Gives up on a slice after `deadline_seconds`.
  Transfer(ucx::Worker& worker, Manifest manifest, SliceConsumer consumer, double deadline_seconds);

  /// The next bucket that has something for the consumer; nothing once the version is whole.
  std::optional<std::size_t> next_bucket();
  /// Pulls from that bucket, which the source has opened. Throws, naming the source, if a slice fails.
  void pull(const OpenBucket& bucket);
  std::int64_t version() const { return manifest_.version; }
  std::size_t bytes_pulled() const { return bytes_pulled_; }

 private:
  Manifest manifest_;
  SliceConsumer consumer_;
  double deadline_seconds_;
  std::size_t next_ = 0, bytes_pulled_ = 0;
  // Declared before the link, which may write to it until it is closed.
  Pages buffer_;
  ucx::Endpoint source_;
};

}  // namespace troupe
