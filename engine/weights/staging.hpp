#pragma once

#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include <troupe/engine/weights/manifest.hpp>
#include <troupe/io/formats/safetensors.hpp>
#include <troupe/io/net/ucx.hpp>

namespace troupe {

class BucketPool;
struct Bucket;

/// One version in buckets. They stay as they are for as long as anyone holds the snapshot.
class Snapshot {
 public:
  Snapshot(std::shared_ptr<BucketPool> pool, std::int64_t version, std::string source,
           std::span<const TensorSource> tensors);
  Snapshot(const Snapshot&) = delete;
  Snapshot& operator=(const Snapshot&) = delete;
  ~Snapshot();

  std::int64_t version() const { return manifest_.version; }
  /// For readers of `worker`. The first call computes the checksums, so that the trainer does not wait for them.
  Manifest manifest(const ucx::Worker& worker);

 private:
  std::shared_ptr<BucketPool> pool_;
  std::vector<std::unique_ptr<Bucket>> buckets_;
  Manifest manifest_;
  std::once_flag summed_;
};

/// The buckets of one process and the newest version in them. Any thread may use it.
///
/// A reader holds one snapshot at a time, so there is at most one more than there are readers, and usually just one.
class Staging {
 public:
  Staging(std::shared_ptr<ucx::Context> context, std::size_t bucket_bytes);

  /// Copies `tensors` into buckets, and never waits for a reader. The version before is withdrawn first: if no reader
  /// holds it, its buckets are the ones that get used.
  void publish(std::int64_t version, std::string source, std::span<const TensorSource> tensors);
  /// Null while a version is being copied.
  std::shared_ptr<Snapshot> newest() const;
  /// Buckets in use or spare.
  std::size_t buckets() const;

 private:
  std::shared_ptr<BucketPool> pool_;
  mutable std::mutex mutex_;
  std::shared_ptr<Snapshot> newest_;
};

}  // namespace troupe
