#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include <troupe/engine/weights/manifest.hpp>
#include <troupe/io/formats/safetensors.hpp>
#include <troupe/io/net/ucx.hpp>

namespace troupe {

class BucketPool;
struct Bucket;

/// A bucket's bytes stay as they are for as long as anyone has this.
struct HeldBucket {
  std::shared_ptr<Bucket> hold;
  OpenBucket location;
};

/// One version, laid out in buckets. One thread at a time may open them.
class Snapshot {
 public:
  enum class Kind : std::uint8_t {
    /// All buckets are filled at once, because the tensors are about to change.
    copied,
    /// A bucket is filled when it is opened, and lives only while it is held. For tensors that stay, as files do.
    streamed,
  };

  Snapshot(std::shared_ptr<BucketPool> pool, Kind kind, std::int64_t version, std::string source,
           TensorSources tensors);

  Kind kind() const { return kind_; }
  std::int64_t version() const { return manifest_.version; }
  /// For readers of `worker`.
  Manifest manifest(const ucx::Worker& worker) const;
  /// Checksums are computed here, so that the trainer does not wait for them.
  HeldBucket open(std::size_t index);

 private:
  std::shared_ptr<Bucket> fill(std::size_t index) const;

  std::shared_ptr<BucketPool> pool_;
  Kind kind_;
  Manifest manifest_;
  TensorSources tensors_;
  /// For each bucket, the tensor of its first slice.
  std::vector<std::size_t> first_tensor_;
  std::vector<std::shared_ptr<Bucket>> copies_;
  std::vector<std::weak_ptr<Bucket>> filled_;
};

/// The buckets of one process and the newest version in them. Any thread may use it.
///
/// A reader holds one snapshot at a time, so there is at most one more than there are readers, and usually just one.
class Staging {
 public:
  Staging(std::shared_ptr<ucx::Context> context, std::size_t bucket_bytes);

  /// Never waits for a reader. The version before is withdrawn first: if no reader holds it, its buckets are the ones
  /// that get used.
  void publish(Snapshot::Kind kind, std::int64_t version, std::string source, TensorSources tensors);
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
