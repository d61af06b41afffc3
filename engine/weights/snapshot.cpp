#include <troupe/engine/weights/changes.hpp>
#include <troupe/engine/weights/snapshot.hpp>
#include <troupe/kernels/cpu/cores.hpp>
#include <troupe/kernels/gpu/device.hpp>
#include <troupe/kernels/gpu/memory.hpp>

namespace troupe {

BucketPool::BucketPool(std::shared_ptr<ucx::Context> context, std::string server, std::size_t bucket_bytes)
    : context_(std::move(context)), server_(std::move(server)), bucket_bytes_(bucket_bytes) {}

std::size_t BucketPool::size() const {
  const std::scoped_lock lock(mutex_);
  return lent_ + spare_[0].size() + spare_[1].size();
}

std::string BucketPool::use_device(c10::Device device) {
  if (device.is_cpu()) return "";
  gpu_ = static_cast<unsigned char>(device.index());
  if (!gpu::runs(gpu::Op::checksum, device) || !context_->moves(gpu::driver()->memory_type())) return "";
  const std::string why = server_.empty() ? "" : gpu::why_not_shared(device, context_->devices());
  has_gpu_ = why.empty();
  return why;
}

void BucketPool::enter_device() const {
  if (gpu_ >= 0) gpu::driver()->make_current(gpu::device_at(gpu_));
}

std::unique_ptr<ucx::Region> BucketPool::make_region(std::size_t bytes, bool on_gpu, ucx::Region::Kind kind) const {
  enter_device();
  if (!on_gpu) return std::make_unique<ucx::Region>(context_, bytes, kind);
  return std::make_unique<ucx::Region>(context_, gpu::allocate(gpu::device_at(gpu_), bytes), bytes,
                                       gpu::driver()->memory_type());
}

Bucket BucketPool::make_readable(std::size_t bytes) const {
  return make_region(std::max<std::size_t>(1, bytes), /*on_gpu=*/false,
                     server_.empty() ? ucx::Region::Kind::own : ucx::Region::Kind::shared);
}

Bucket BucketPool::take(bool on_gpu) {
  const std::scoped_lock lock(mutex_);
  const auto kind = server_.empty() ? ucx::Region::Kind::own : ucx::Region::Kind::shared;
  auto& spare = spare_[on_gpu ? 1 : 0];
  if (spare.empty()) spare.emplace(made_++, make_region(bucket_bytes_, on_gpu, kind));
  auto oldest = spare.extract(spare.begin());
  ++lent_;
  return {oldest.mapped().release(), [pool = shared_from_this(), &spare, age = oldest.key()](ucx::Region* free) {
            const std::scoped_lock pool_lock(pool->mutex_);
            --pool->lent_;
            spare.emplace(age, free);
          }};
}

void BucketPool::drop_spare() {
  const std::scoped_lock lock(mutex_);
  enter_device();
  spare_[0].clear();
}

Snapshot::Snapshot(std::shared_ptr<BucketPool> pool, Kind kind, Manifest manifest, TensorSources tensors,
                   std::shared_ptr<Snapshot> previous)
    : pool_(std::move(pool)),
      kind_(kind),
      manifest_(std::move(manifest)),
      on_gpu_(manifest_.origin == Origin::gpu_buckets && pool_->has_gpu()),
      layout_(lay_out(manifest_)),
      tensors_(std::move(tensors)),
      checksums_(layout_.size()),
      filled_(layout_.size()),
      previous_(std::move(previous)),
      changes_(layout_.size()) {
  ensure(manifest_.bucket_bytes <= pool_->bucket_bytes(), "a job has one size of bucket");
  if (kind != Kind::copied) return;
  for (std::size_t i = 0; i < filled_.size(); ++i) filled_[i] = copies_.emplace_back(fill(i));
  tensors_.clear();
}

Bucket Snapshot::fill(std::size_t bucket) {
  Bucket filled = pool_->take(on_gpu_);
  std::vector<std::uint64_t>& checksums = checksums_[bucket];
  const bool known = !checksums.empty();
  checksums.resize(layout_[bucket].size());
  const auto read = [&](const Slice& slice) {
    const auto bytes = filled->bytes().subspan(slice.bucket_offset, slice.bytes);
    tensors_[slice.tensor].read(slice.tensor_offset, bytes);
    return bytes;
  };
  if (on_gpu_) {
    std::vector<std::span<const std::byte>> pieces;
    gpu::copy_together([&] { std::ranges::transform(layout_[bucket], std::back_inserter(pieces), read); });
    if (!known) checksums = gpu::checksums(pieces);
    return filled;
  }
  for_each_index(checksums.size(), [&](std::size_t i) {
    const auto bytes = read(layout_[bucket][i]);
    // Now, while it is in the cache, this costs a quarter of what it would later.
    if (!known) checksums[i] = manifest_.checksum_of(bytes);
  });
  return filled;
}

void Snapshot::revoke() {
  const std::scoped_lock lock(filling_);
  revoked_ = true;
}

bool Snapshot::retire() {
  const std::scoped_lock lock(filling_);
  previous_.reset();
  return was_asked_for_changes_ && kind_ == Kind::copied && !on_gpu_;
}

void Snapshot::find_changes(std::size_t bucket) {
  const std::vector<Slice>& slices = layout_[bucket];
  std::vector<std::vector<Change>> by_slice(slices.size());
  for_each_index(slices.size(), [&](std::size_t i) {
    const auto bytes_of = [&](const Snapshot& version) {
      return version.copies_.at(bucket)->bytes().subspan(slices[i].bucket_offset, slices[i].bytes);
    };
    by_slice[i] = changes_between(bytes_of(*previous_), bytes_of(*this));
  });
  BucketChanges& changes = changes_[bucket] = {previous_->manifest_.version};
  if (std::ranges::all_of(changes_, [](const BucketChanges& one) { return one.base >= 0; })) previous_.reset();
  for (const auto& own : by_slice)
    changes.ends.push_back((changes.ends.empty() ? 0 : changes.ends.back()) + own.size());
  // A receiver reads its base back to apply them, which has to cost less than the bytes that are spared.
  if (4 * changes.ends.back() * sizeof(Change) > bytes_in(bucket)) return;
  changes.memory = pool_->make_readable(changes.ends.back() * sizeof(Change));
  auto out = changes.memory->bytes().begin();
  for (const auto& own : by_slice) out = std::ranges::copy(std::as_bytes(std::span(own)), out).out;
}

std::optional<std::pair<Bucket, OpenBucket>> Snapshot::open(std::size_t bucket, std::int64_t base) {
  const std::scoped_lock lock(filling_);
  if (revoked_) return std::nullopt;
  ensure(has(bucket), "only a bucket that is there is opened");
  was_asked_for_changes_ = was_asked_for_changes_ || base >= 0;
  const BucketChanges& changes = changes_.at(bucket);
  if (previous_ && previous_->manifest_.version == base && changes.base < 0) find_changes(bucket);
  const bool gives_changes = changes.memory && changes.base == base;
  Bucket filled = gives_changes ? changes.memory : filled_[bucket].lock();
  if (!filled) filled_[bucket] = filled = fill(bucket);
  const auto address = reinterpret_cast<std::uint64_t>(filled->bytes().data());
  return std::pair(filled,
                   OpenBucket{pool_->server(), address, filled->key(), checksums_[bucket], on_gpu_ && !gives_changes,
                              gives_changes ? changes.ends : std::vector<std::uint64_t>()});
}

std::size_t Snapshot::bytes_in(std::size_t bucket) const {
  std::size_t bytes = 0;
  for (const Slice& slice : layout_.at(bucket)) bytes += slice.bytes;
  return bytes;
}

}  // namespace troupe
