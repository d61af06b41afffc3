#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include <troupe/engine/weights/manifest.hpp>
#include <troupe/io/net/ucx.hpp>

namespace troupe {

/// Its bytes stay as they are for as long as anyone has it.
using Bucket = std::shared_ptr<ucx::Region>;

/// Keeps buckets between versions, because mapping and registering them costs more than filling them. Any thread may
/// use it.
class BucketPool : public std::enable_shared_from_this<BucketPool> {
 public:
  /// Other processes read the buckets through `server`. Without one they serve only this process.
  BucketPool(std::shared_ptr<ucx::Context> context, std::string server, std::size_t bucket_bytes);

  const std::string& server() const { return server_; }
  std::size_t bucket_bytes() const { return bucket_bytes_; }
  /// In use or spare.
  std::size_t size() const;

  /// The bucket comes back when its last holder lets go.
  Bucket take();
  void drop_spare();

 private:
  std::shared_ptr<ucx::Context> context_;
  std::string server_;
  std::size_t bucket_bytes_;
  mutable std::mutex mutex_;
  std::size_t lent_ = 0, made_ = 0;
  /// The oldest is used first. So the bucket that a version fills only in part is the same each time, and the rest of
  /// it takes up no memory.
  std::map<std::size_t, std::unique_ptr<ucx::Region>> spare_;
};

/// One version, laid out in buckets. One thread at a time may use it, but any may revoke it.
class Snapshot {
 public:
  enum class Kind : std::uint8_t {
    /// All buckets are filled at once, because the tensors are about to change.
    copied,
    /// A bucket is filled when it is opened, and lives only while it is held. For tensors that stay, as files do, or
    /// until it is revoked.
    streamed,
    /// Streamed from a receiver's own tensors, as far as they have arrived.
    relayed,
  };

  /// `tensors` are those of the manifest.
  Snapshot(std::shared_ptr<BucketPool> pool, Kind kind, Manifest manifest, TensorSources tensors);

  const Manifest& manifest() const { return manifest_; }
  /// Whether this bucket can be opened yet.
  bool has(std::size_t bucket) const { return kind_ != Kind::relayed || !checksums_.at(bucket).empty(); }
  /// Nothing once it is revoked.
  std::optional<std::pair<Bucket, OpenBucket>> open(std::size_t bucket);
  std::size_t bytes_in(std::size_t bucket) const;

  /// For a relay. It passes on the source's checksums, so they cover the whole way.
  void arrived(std::size_t bucket, std::vector<std::uint64_t> checksums) {
    checksums_.at(bucket) = std::move(checksums);
  }
  /// Its tensors are about to change, or will never be whole. Buckets that are open stay good, and one that is being
  /// filled is waited for.
  void revoke();
  bool revoked() const { return revoked_; }

 private:
  Bucket fill(std::size_t bucket);

  std::shared_ptr<BucketPool> pool_;
  Kind kind_;
  Manifest manifest_;
  BucketLayout layout_;
  TensorSources tensors_;
  std::vector<std::vector<std::uint64_t>> checksums_;
  std::vector<Bucket> copies_;
  std::vector<Bucket::weak_type> filled_;
  std::mutex filling_;
  std::atomic<bool> revoked_ = false;
};

}  // namespace troupe
