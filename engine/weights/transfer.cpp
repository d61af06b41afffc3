#include <algorithm>
#include <bit>
#include <ranges>

#include <troupe/engine/weights/changes.hpp>
#include <troupe/engine/weights/transfer.hpp>
#include <troupe/io/clock.hpp>
#include <troupe/kernels/cpu/cores.hpp>
#include <troupe/kernels/gpu/driver.hpp>
#include <troupe/kernels/gpu/memory.hpp>

namespace troupe {
namespace {

constexpr std::size_t buckets_ahead = 2, slices_ahead = 8;
constexpr double turn_seconds = 0.005;

}  // namespace

Transfer::Transfer(Manifest manifest, std::shared_ptr<Sink> sink, Staging& staging, Links& links,
                   double timeout_seconds, std::int64_t base)
    : manifest_(std::move(manifest)),
      layout_(lay_out(manifest_)),
      sink_(std::move(sink)),
      relay_(sink_->read ? staging.relay(manifest_, *sink_) : nullptr),
      pool_(staging.pool()),
      links_(links),
      timeout_seconds_(timeout_seconds),
      base_(base) {
  for (const auto& slices : layout_) {
    for (const Slice& slice : slices) largest_slice_ = std::max(largest_slice_, (slice.bytes + 63) / 64 * 64);
  }
}

void Transfer::read_from(std::vector<std::string> holders) {
  leave_holders();
  holders_ = std::move(holders);
}

void Transfer::leave_holders() {
  if (has_work()) links_.drop(holder_name());
  holders_.clear();
  open_.clear();
  changes_.reset();
  asked_ = finished_;
  stored_ = landed_ = started_ = 0;
  waited_seconds_ = 0;
}

std::size_t Transfer::holder_of(std::size_t bucket) const {
  return holders_.size() > 1 ? manifest_.source_of(layout_[bucket].front().tensor) : 0;
}

std::optional<Transfer::Ask> Transfer::next_to_open() {
  if (holders_.empty() || asked_ == std::min(layout_.size(), finished_ + buckets_ahead)) return std::nullopt;
  // The answers of two holders could overtake each other.
  if (holder_of(asked_) != holder()) return std::nullopt;
  const std::size_t first = *std::ranges::lower_bound(std::views::iota(std::size_t{0}, finished_ + 1), holder(), {},
                                                      [&](std::size_t bucket) { return holder_of(bucket); });
  const bool skips = wanted_slices(asked_).empty();
  return Ask{asked_++ - first, finished_ - first, skips};
}

std::vector<std::size_t> Transfer::wanted_slices(std::size_t bucket) const {
  const std::vector<Slice>& slices = layout_[bucket];
  std::vector<std::size_t> wanted;
  for (std::size_t i = 0; i < slices.size(); ++i) {
    if (!sink_->wants || sink_->wants(manifest_.tensors[slices[i].tensor])) wanted.push_back(i);
  }
  return wanted;
}

void Transfer::advance() {
  const OpenBucket& bucket = open_.front();
  const std::vector<Slice>& slices = layout_[finished_];
  const std::vector<std::size_t> wanted = wanted_slices(finished_);
  if (wanted.empty()) return finish_bucket();
  pool_.enter_device();
  ucx::Endpoint* link = links_.to(bucket.server, holder_name());
  const auto* mapped = std::bit_cast<const std::byte*>(bucket.address);
  if (link != nullptr) mapped = bucket.on_gpu ? nullptr : link->map(bucket.key, bucket.address);
  if (!bucket.change_ends.empty()) {
    if (!read_changes(link, mapped)) return;
    for_each_index(wanted.size(), [&](std::size_t i) { store_changed(wanted[i]); });
    bytes_read_ += bucket.change_ends.back() * sizeof(Change);
  } else {
    if (mapped == nullptr && !read_slices(*link, wanted)) return;
    if (mapped != nullptr) store_all(wanted, [&](std::size_t i) { return mapped + slices[wanted[i]].bucket_offset; });
    for (const std::size_t slice : wanted) bytes_read_ += slices[slice].bytes;
  }
  finish_bucket();
}

void Transfer::finish_bucket() {
  OpenBucket& bucket = open_.front();
  BucketChanges changes{base_, std::exchange(changes_, nullptr), std::move(bucket.change_ends)};
  if (relay_) relay_->arrived(finished_, std::move(bucket.checksums), std::move(changes));
  open_.pop_front();
  ++finished_;
  stored_ = landed_ = started_ = 0;
}

bool Transfer::read_slices(ucx::Endpoint& link, const std::vector<std::size_t>& wanted) {
  const OpenBucket& bucket = open_.front();
  const std::vector<Slice>& slices = layout_[finished_];
  const ucx::Region& landing = links_.landing(pool_, slices_ahead * largest_slice_, bucket.on_gpu && pool_.has_gpu());
  MemoryType type = MemoryType::host;
  if (bucket.on_gpu) type = gpu::driver() != nullptr ? gpu::driver()->memory_type() : MemoryType::cuda;
  const auto place_of = [&](std::size_t turn) {
    return landing.bytes().subspan(turn % slices_ahead * largest_slice_, slices[wanted[turn]].bytes);
  };
  for (const double end = steady_seconds() + turn_seconds; stored_ < wanted.size() && steady_seconds() < end;) {
    for (; started_ < std::min(wanted.size(), stored_ + slices_ahead); ++started_) {
      link.start_read(bucket.key, bucket.address + slices[wanted[started_]].bucket_offset, type, landing,
                      place_of(started_));
    }
    if (!await_read(link)) continue;
    // A GPU checks and stores all that were on their way together.
    if (++landed_ < started_ && bucket.on_gpu && pool_.has_gpu()) continue;
    store_all(std::span(wanted).subspan(stored_, landed_ - stored_),
              [&](std::size_t i) { return place_of(stored_ + i).data(); });
    stored_ = landed_;
  }
  return stored_ == wanted.size();
}

bool Transfer::read_changes(ucx::Endpoint* link, const std::byte* mapped) {
  const OpenBucket& bucket = open_.front();
  const std::size_t bytes = bucket.change_ends.back() * sizeof(Change);
  if (!changes_) {
    ensure(base_ >= 0 && std::ranges::is_sorted(bucket.change_ends) && bytes <= manifest_.bucket_bytes,
           "changes come when they are asked for, and fit a bucket");
    changes_ = pool_.make_readable(bytes);
    if (mapped != nullptr) std::copy_n(mapped, bytes, changes_->bytes().data());
    if (mapped != nullptr || bytes == 0) return true;
    link->start_read(bucket.key, bucket.address, MemoryType::host, *changes_, changes_->bytes().first(bytes));
  }
  return await_read(*link);
}

bool Transfer::await_read(ucx::Endpoint& link) {
  const bool has_ended = link.finish_read(turn_seconds);
  waited_seconds_ = has_ended ? 0 : waited_seconds_ + turn_seconds;
  if (waited_seconds_ > timeout_seconds_) {
    throw PeerError("{} sent nothing of version {} for {} s", holder_name(), manifest_.version, timeout_seconds_);
  }
  return has_ended;
}

void Transfer::store_changed(std::size_t index) const {
  const Slice& slice = layout_[finished_][index];
  const std::vector<std::uint64_t>& ends = open_.front().change_ends;
  const auto* all = reinterpret_cast<const Change*>(changes_->bytes().data());
  thread_local std::vector<std::byte> bytes;
  bytes.resize(slice.bytes);
  sink_->read_base(manifest_.tensors[slice.tensor], slice.tensor_offset, bytes);
  // Whatever is wrong with the changes or with the base shows in the checksum.
  apply_changes({all + (index == 0 ? 0 : ends.at(index - 1)), all + ends.at(index)}, bytes);
  store(index, bytes.data());
}

void Transfer::store_all(std::span<const std::size_t> indices,
                         const std::function<const std::byte*(std::size_t)>& place_of) const {
  if (!open_.front().on_gpu || !pool_.has_gpu())
    return for_each_index(indices.size(), [&](std::size_t i) { store(indices[i], place_of(i)); });
  std::vector<std::span<const std::byte>> pieces(indices.size());
  for (std::size_t i = 0; i < indices.size(); ++i) pieces[i] = {place_of(i), layout_[finished_][indices[i]].bytes};
  const std::vector<std::uint64_t> checksums = gpu::checksums(pieces);
  gpu::copy_together([&] {
    for (std::size_t i = 0; i < indices.size(); ++i) store(indices[i], pieces[i].data(), checksums[i]);
  });
}

void Transfer::store(std::size_t index, const std::byte* bytes, std::optional<std::uint64_t> checksum) const {
  const Slice& slice = layout_[finished_][index];
  const TensorInfo& tensor = manifest_.tensors[slice.tensor];
  if ((checksum ? *checksum : manifest_.checksum_of({bytes, slice.bytes})) != open_.front().checksums.at(index)) {
    throw PeerError("{} of version {} arrived damaged from {}", tensor.name, manifest_.version, holder_name());
  }
  sink_->store(tensor, slice.tensor_offset, {bytes, slice.bytes});
}

}  // namespace troupe
