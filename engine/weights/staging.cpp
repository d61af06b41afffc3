#include <algorithm>
#include <atomic>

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
  Bucket(const std::shared_ptr<ucx::Context>& context, std::size_t bytes, std::atomic<std::size_t>& count)
      : memory(bytes), region(context, memory.bytes()), alive(count) {
    ++alive;
  }
  Bucket(const Bucket&) = delete;
  Bucket& operator=(const Bucket&) = delete;
  ~Bucket() { --alive; }

  Pages memory;
  ucx::Region region;
  std::atomic<std::size_t>& alive;
};

/// Keeps buckets between versions, because mapping and registering them costs more than filling them.
class BucketPool {
 public:
  BucketPool(std::shared_ptr<ucx::Context> context, std::size_t bytes) : context_(std::move(context)), bytes_(bytes) {}

  std::size_t bucket_bytes() const { return bytes_; }
  std::size_t alive() const { return alive_; }

  std::unique_ptr<Bucket> take() {
    const std::scoped_lock lock(mutex_);
    if (spare_.empty()) return std::make_unique<Bucket>(context_, bytes_, alive_);
    auto bucket = std::move(spare_.back());
    spare_.pop_back();
    return bucket;
  }

  void give_back(std::vector<std::unique_ptr<Bucket>>& buckets) {
    const std::scoped_lock lock(mutex_);
    std::move(buckets.rbegin(), buckets.rend(), std::back_inserter(spare_));
  }

  void drop_spare() {
    const std::scoped_lock lock(mutex_);
    spare_.clear();
  }

 private:
  std::shared_ptr<ucx::Context> context_;
  std::size_t bytes_;
  std::atomic<std::size_t> alive_ = 0;
  std::mutex mutex_;
  std::vector<std::unique_ptr<Bucket>> spare_;
};

Snapshot::Snapshot(std::shared_ptr<BucketPool> pool, std::int64_t version, std::string source,
                   std::span<const TensorSource> tensors)
    : pool_(std::move(pool)), manifest_{.version = version, .source = std::move(source)} {
  const std::size_t size = pool_->bucket_bytes();
  std::size_t used = size;
  for (const TensorSource& tensor : tensors) {
    for (std::size_t done = 0; done < tensor.bytes;) {
      if (used == size) {
        const Bucket& bucket = *buckets_.emplace_back(pool_->take());
        manifest_.buckets.push_back(
            {reinterpret_cast<std::uint64_t>(bucket.memory.bytes().data()), bucket.region.key()});
        used = 0;
      }
      const std::size_t count = std::min({tensor.bytes - done, size - used, max_slice_bytes});
      tensor.read(done, buckets_.back()->memory.bytes().subspan(used, count));
      manifest_.slices.push_back({tensor.name, tensor.dtype, done, count, buckets_.size() - 1, used});
      done += count;
      used += (count + alignment - 1) / alignment * alignment;
    }
  }
}

Snapshot::~Snapshot() { pool_->give_back(buckets_); }

Manifest Snapshot::manifest(const ucx::Worker& worker) {
  std::call_once(summed_, [&] {
    for (Slice& slice : manifest_.slices) {
      slice.checksum = checksum(buckets_[slice.bucket]->memory.bytes().subspan(slice.bucket_offset, slice.bytes));
    }
  });
  Manifest manifest = manifest_;
  manifest.worker = worker.address();
  return manifest;
}

Staging::Staging(std::shared_ptr<ucx::Context> context, std::size_t bucket_bytes)
    : pool_(std::make_shared<BucketPool>(std::move(context),
                                         std::max(alignment, bucket_bytes / alignment * alignment))) {}

void Staging::publish(std::int64_t version, std::string source, std::span<const TensorSource> tensors) {
  const auto replace = [&](std::shared_ptr<Snapshot> snapshot) {
    const std::scoped_lock lock(mutex_);
    newest_ = std::move(snapshot);
  };
  replace(nullptr);
  replace(std::make_shared<Snapshot>(pool_, version, std::move(source), tensors));
  pool_->drop_spare();
}

std::shared_ptr<Snapshot> Staging::newest() const {
  const std::scoped_lock lock(mutex_);
  return newest_;
}

std::size_t Staging::buckets() const { return pool_->alive(); }

}  // namespace troupe
