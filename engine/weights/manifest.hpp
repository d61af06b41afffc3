#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <troupe/io/formats/wire.hpp>

namespace troupe {

/// Some bytes of one tensor, in one bucket.
struct Slice {
  std::string tensor, dtype;
  std::uint64_t tensor_offset = 0, bucket_offset = 0, bytes = 0;

  TROUPE_WIRE(tensor, dtype, tensor_offset, bucket_offset, bytes)
};

/// One version of the weights, as its source announces it.
struct Manifest {
  std::int64_t version = 0;
  /// The source's name for people, and the address of its UCX worker.
  std::string source, worker;
  std::vector<std::vector<Slice>> buckets;

  TROUPE_WIRE(version, source, worker, buckets)
};

/// Where a reader finds a bucket that it has opened, and the checksum of each slice in it.
struct OpenBucket {
  std::uint64_t address = 0;
  std::string key;
  std::vector<std::uint64_t> checksums;

  TROUPE_WIRE(address, key, checksums)
};

}  // namespace troupe
