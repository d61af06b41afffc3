#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <string>
#include <vector>

#include <troupe/io/formats/safetensors.hpp>
#include <troupe/io/formats/wire.hpp>

namespace troupe {

/// Whom a version is for. Each channel has a newest version of its own.
enum class Channel : std::uint16_t {
  /// This channel carries the trained weights, in the sampler's dtype.
  sampler = 0,
  /// This channel carries the weights under the adapters, which a sampler needs once.
  frozen = 1,
  /// This channel carries the trained weights and the optimizer's moments, for a checkpoint.
  disk = 2,
  /// This channel carries the trainers' frozen weights, for a checkpoint that has none to share with an earlier one.
  base = 3,
  /// This channel carries all that the first trainer starts from. The channels of the other shares follow.
  trainer = 4,
  /// This channel carries the model of the first role in the table, if that has one. The channels of the others follow.
  stage = 2048,
  last_stage = UINT16_MAX,
};

inline Channel trainer_channel(std::int64_t share) {
  return std::bit_cast<Channel>(static_cast<std::uint16_t>(static_cast<std::int64_t>(Channel::trainer) + share));
}

inline Channel stage_channel(std::int64_t index) {
  return std::bit_cast<Channel>(static_cast<std::uint16_t>(static_cast<std::int64_t>(Channel::stage) + index));
}

/// Where the tensors of a version come from.
enum class Origin : std::uint8_t {
  host,
  /// They come from a GPU, through buckets on the host. Each copy costs microseconds, so the slices are large.
  gpu,
  /// They come from a GPU through buckets on that GPU, with checksums that a GPU can compute.
  gpu_buckets,
};

/// One version, or the share of it that one source announces.
struct Manifest {
  Channel channel = Channel::sampler;
  std::int64_t version = 0;
  std::uint64_t bucket_bytes = 0;
  std::vector<TensorInfo> tensors;
  /// These are the places in `tensors` at which each source after the first begins. No bucket has the tensors of two
  /// sources.
  std::vector<std::uint64_t> source_starts;
  Origin origin = Origin::host;

  /// Returns the checksum of a slice, wherever that lies.
  std::uint64_t checksum_of(std::span<const std::byte> bytes) const;

  std::size_t source_of(std::size_t tensor) const {
    return std::ranges::upper_bound(source_starts, tensor) - source_starts.begin();
  }

  TROUPE_WIRE(channel, version, bucket_bytes, tensors, source_starts, origin)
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
  /// This is the address of the holder's UCX server.
  std::string server;
  std::uint64_t address = 0;
  std::string key;
  std::vector<std::uint64_t> checksums;
  bool on_gpu = false;
  /// If it has any, the memory holds only Changes from the reader's base, and those of each slice end at these counts.
  /// The checksums are still those of the whole slices.
  std::vector<std::uint64_t> change_ends;

  TROUPE_WIRE(server, address, key, checksums, on_gpu, change_ends)
};

}  // namespace troupe
