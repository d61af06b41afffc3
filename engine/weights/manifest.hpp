#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <troupe/io/formats/wire.hpp>

namespace troupe {

/// Some bytes of one tensor, in one bucket.
struct Slice {
  std::string tensor, dtype;
  std::uint64_t tensor_offset = 0, bytes = 0;
  std::uint64_t bucket = 0, bucket_offset = 0;
  std::uint64_t checksum = 0;

  TROUPE_WIRE(tensor, dtype, tensor_offset, bytes, bucket, bucket_offset, checksum)
};

/// Where a reader finds a bucket.
struct BucketAddress {
  std::uint64_t address = 0;
  std::string key;

  TROUPE_WIRE(address, key)
};

/// One version of the weights, as its source announces it.
struct Manifest {
  std::int64_t version = 0;
  /// The source's name for people, and the address of its UCX worker.
  std::string source, worker;
  std::vector<BucketAddress> buckets;
  std::vector<Slice> slices;

  TROUPE_WIRE(version, source, worker, buckets, slices)
};

}  // namespace troupe
