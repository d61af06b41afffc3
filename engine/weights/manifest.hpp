#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <troupe/io/formats/safetensors.hpp>
#include <troupe/io/formats/wire.hpp>

namespace troupe {

/// Whom a version is for. Each channel has a newest version of its own.
enum class Channel : std::uint8_t {
  /// The weights, in the sampler's dtype.
  sampler,
  /// The weights and the optimizer's moments that the run starts from.
  trainer,
  /// The same, for a checkpoint.
  disk,
};

/// One version, as its source announces it.
struct Manifest {
  Channel channel = Channel::sampler;
  std::int64_t version = 0;
  std::uint64_t bucket_bytes = 0;
  std::vector<TensorInfo> tensors;

  TROUPE_WIRE(channel, version, bucket_bytes, tensors)
};

/// Some bytes of one of a manifest's tensors, in one bucket: what is checked and stored at a time.
struct Slice {
  std::size_t tensor = 0, tensor_offset = 0, bucket_offset = 0, bytes = 0;
};

/// The slices of each bucket. Every process works them out alike, so they never travel.
using BucketLayout = std::vector<std::vector<Slice>>;

BucketLayout lay_out(const Manifest& manifest);

/// Where a reader finds a bucket that it has opened, and the checksum of each slice in it.
struct OpenBucket {
  /// The address of the holder's UCX server.
  std::string server;
  std::uint64_t address = 0;
  std::string key;
  std::vector<std::uint64_t> checksums;

  TROUPE_WIRE(server, address, key, checksums)
};

}  // namespace troupe
