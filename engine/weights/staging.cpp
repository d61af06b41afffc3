#include <algorithm>

#include <troupe/engine/weights/staging.hpp>
#include <troupe/io/hash.hpp>
#include <troupe/io/memory.hpp>

namespace troupe {
namespace {

// Slices start and end at multiples of this, so none splits an element.
constexpr std::size_t alignment = 8;
// A receiver pulls, checks and stores a slice while it is in the cache.
constexpr std::size_t max_slice_bytes = std::size_t{4} << 20;

}  // namespace

struct Bucket {
  Bucket(const std::shared_ptr<ucx::Context>& context, std::size_t bytes)
      : memory(bytes), region(context, memory.bytes()) {}

  std::span<std::byte> bytes_of(const Slice& slice) const {
    return memory.bytes().subspan(slice.bucket_offset, slice.bytes);
  }

  Pages memory;
  ucx::Region region;
  /// Of its present content; empty until it is first opened.
  std::vector<std::uint64_t> checksums;
};

/// Keeps buckets between versions, because mapping and registering them costs more than filling them.
class BucketPool : public std::enable_shared_from_this<BucketPool> {
 public:
  BucketPool(std::shared_ptr<ucx::Context> context, std::size_t bytes) : context_(std::move(context)), bytes_(bytes) {}

  std::size_t bucket_bytes() const { return bytes_; }

  std::size_t size() {
    const std::scoped_lock lock(mutex_);
    return lent_ + spare_.size();
  }

  /// The bucket comes back when its last holder lets go.
  std::shared_ptr<Bucket> take() {
    const std::scoped_lock lock(mutex_);
    if (spare_.empty()) spare_.push_back(std::make_unique<Bucket>(context_, bytes_));
    Bucket* bucket = spare_.back().release();
    spare_.pop_back();
    ++lent_;
    bucket->checksums.clear();
    return {bucket, [pool = shared_from_this()](Bucket* free) { pool->give_back(free); }};
  }

  void drop_spare() {
    const std::scoped_lock lock(mutex_);
    spare_.clear();
  }

 private:
  void give_back(Bucket* bucket) {
    const std::scoped_lock lock(mutex_);
    --lent_;
    spare_.emplace_back(bucket);
  }

  std::shared_ptr<ucx::Context> context_;
  std::size_t bytes_;
  std::mutex mutex_;
  std::size_t lent_ = 0;
  std::vector<std::unique_ptr<Bucket>> spare_;
};

Snapshot::Snapshot(std::shared_ptr<BucketPool> pool, Kind kind, std::int64_t version, std::string source,
                   TensorSources tensors)
    : pool_(std::move(pool)),
      kind_(kind),
      manifest_{.version = version, .source = std::move(source)},
      tensors_(std::move(tensors)) {
  const std::size_t size = pool_->bucket_bytes();
  std::size_t used = size;
  for (std::size_t i = 0; i < tensors_.size(); ++i) {
    const TensorSource& tensor = tensors_[i];
    for (std::size_t done = 0; done < tensor.bytes;) {
      if (used == size) {
        manifest_.buckets.emplace_back();
        first_tensor_.push_back(i);
        used = 0;
      }
      const std::size_t count = std::min({tensor.bytes - done, size - used, max_slice_bytes});
      manifest_.buckets.back().push_back({tensor.name, tensor.dtype, done, used, count});
      done += count;
      used += (count + alignment - 1) / alignment * alignment;
    }
  }
  filled_.resize(manifest_.buckets.size());
  if (kind == Kind::streamed) return;
  for (std::size_t i = 0; i < filled_.size(); ++i) filled_[i] = copies_.emplace_back(fill(i));
  tensors_.clear();
}

std::shared_ptr<Bucket> Snapshot::fill(std::size_t index) const {
  std::shared_ptr<Bucket> bucket = pool_->take();
  std::size_t tensor = first_tensor_[index];
  for (const Slice& slice : manifest_.buckets[index]) {
    while (tensors_[tensor].name != slice.tensor) ++tensor;
    tensors_[tensor].read(slice.tensor_offset, bucket->bytes_of(slice));
  }
  return bucket;
}

Manifest Snapshot::manifest(const ucx::Worker& worker) const {
  Manifest manifest = manifest_;
  manifest.worker = worker.address();
  return manifest;
}

HeldBucket Snapshot::open(std::size_t index) {
  std::shared_ptr<Bucket> bucket = filled_.at(index).lock();
  if (!bucket) filled_[index] = bucket = fill(index);
  if (bucket->checksums.empty()) {
    for (const Slice& slice : manifest_.buckets[index]) bucket->checksums.push_back(checksum(bucket->bytes_of(slice)));
  }
  return {bucket,
          {reinterpret_cast<std::uint64_t>(bucket->memory.bytes().data()), bucket->region.key(), bucket->checksums}};
}

Staging::Staging(std::shared_ptr<ucx::Context> context, std::size_t bucket_bytes)
    : pool_(std::make_shared<BucketPool>(std::move(context),
                                         std::max(alignment, bucket_bytes / alignment * alignment))) {}

void Staging::publish(Snapshot::Kind kind, std::int64_t version, std::string source, TensorSources tensors) {
  const auto replace = [&](std::shared_ptr<Snapshot> snapshot) {
    const std::scoped_lock lock(mutex_);
    newest_ = std::move(snapshot);
  };
  replace(nullptr);
  replace(std::make_shared<Snapshot>(pool_, kind, version, std::move(source), std::move(tensors)));
  pool_->drop_spare();
}

std::shared_ptr<Snapshot> Staging::newest() const {
  const std::scoped_lock lock(mutex_);
  return newest_;
}

std::size_t Staging::buckets() const { return pool_->size(); }

}  // namespace troupe
