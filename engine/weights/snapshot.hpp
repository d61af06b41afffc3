#pragma once

#include <array>
#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include <troupe/engine/weights/manifest.hpp>
#include <troupe/io/net/ucx.hpp>

namespace c10 {
struct Device;
}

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
  /// Counts the buckets that are in use or spare.
  std::size_t size() const;

  /// From now on it can make buckets on this device, if that is a GPU whose memory UCX can move and check. With a
  /// server, it first tries whether another process can read one. Returns why that has failed, or an empty string.
  std::string use_device(c10::Device device);
  bool has_gpu() const { return has_gpu_; }
  /// Gives the calling thread that GPU's context, if there is one. Without it UCX neither unpins host memory nor uses
  /// the key of another GPU's, and says nothing.
  void enter_device() const;
  /// Returns memory of any size, which the pool does not keep.
  std::unique_ptr<ucx::Region> make_region(std::size_t bytes, bool on_gpu, ucx::Region::Kind kind) const;

  /// Returns host memory that other processes can read.
  Bucket make_readable(std::size_t bytes) const;

  /// The bucket comes back when its last holder lets go.
  Bucket take(bool on_gpu = false);
  /// Frees the spare buckets. Those on a GPU stay: UCX never unmaps them in the readers, so freeing them would give
  /// nothing back.
  void drop_spare();

 private:
  std::shared_ptr<ucx::Context> context_;
  std::string server_;
  std::size_t bucket_bytes_;
  mutable std::mutex mutex_;
  /// The index is below 0 without a GPU.
  std::atomic<int> gpu_ = -1;
  std::atomic<bool> has_gpu_ = false;
  std::size_t lent_ = 0, made_ = 0;
  /// The oldest spare bucket is used first. So the bucket that a version fills only in part is the same each time, and
  /// the rest of it takes up no memory. The first map has the host's buckets, and the second the GPU's.
  std::array<std::map<std::size_t, std::unique_ptr<ucx::Region>>, 2> spare_;
};

/// The changes that lead from the version `base` to one bucket of a later one, as in OpenBucket. Without any `memory`,
/// they would be too many to be worth it.
struct BucketChanges {
  std::int64_t base = -1;
  Bucket memory;
  std::vector<std::uint64_t> ends;
};

/// One version, laid out in buckets. One thread at a time may use it, but any may revoke it.
class Snapshot {
 public:
  enum class Kind : std::uint8_t {
    /// All buckets are filled at once, because the tensors are about to change.
    copied,
    /// A bucket is filled when it is opened, and lives only while it is held. This is for tensors that stay as they
    /// are, as files do, or that stay until the snapshot is revoked.
    streamed,
    /// Buckets are streamed from a receiver's own tensors, as far as those have arrived.
    relayed,
  };

  /// `tensors` are those of the manifest. It can give the changes since a `previous` one, which it keeps until it has.
  Snapshot(std::shared_ptr<BucketPool> pool, Kind kind, Manifest manifest, TensorSources tensors,
           std::shared_ptr<Snapshot> previous = nullptr);

  const Manifest& manifest() const { return manifest_; }
  Kind kind() const { return kind_; }
  /// Whether this bucket can be opened yet.
  bool has(std::size_t bucket) const { return kind_ != Kind::relayed || !checksums_.at(bucket).empty(); }
  /// Opens a bucket, or returns nothing once the snapshot is revoked. A reader that has the version `base` may get only
  /// the changes.
  std::optional<std::pair<Bucket, OpenBucket>> open(std::size_t bucket, std::int64_t base = -1);
  /// Lets go of the previous version. Returns whether this one should be kept as that of the next.
  bool retire();
  std::size_t bytes_in(std::size_t bucket) const;

  /// A relay calls this for each bucket. It passes on the source's checksums, so they cover the whole way.
  void arrived(std::size_t bucket, std::vector<std::uint64_t> checksums, BucketChanges changes = {}) {
    checksums_.at(bucket) = std::move(checksums);
    changes_.at(bucket) = std::move(changes);
  }
  /// Revokes the snapshot, whose tensors are about to change or will never be whole. Buckets that are open stay good,
  /// and one that is being filled is waited for.
  void revoke();
  bool revoked() const { return revoked_; }

 private:
  Bucket fill(std::size_t bucket);
  void find_changes(std::size_t bucket);

  std::shared_ptr<BucketPool> pool_;
  Kind kind_;
  Manifest manifest_;
  bool on_gpu_;
  BucketLayout layout_;
  TensorSources tensors_;
  std::vector<std::vector<std::uint64_t>> checksums_;
  std::vector<Bucket> copies_;
  std::vector<Bucket::weak_type> filled_;
  std::shared_ptr<Snapshot> previous_;
  std::vector<BucketChanges> changes_;
  bool was_asked_for_changes_ = false;
  std::mutex filling_;
  std::atomic<bool> revoked_ = false;
};

}  // namespace troupe
