#include <algorithm>

#include <troupe/engine/weights/transfer.hpp>
#include <troupe/io/hash.hpp>
#include <troupe/models/weights.hpp>

namespace troupe {
namespace {

const WeightTarget* target_of(const WeightSink& sink, const std::string& tensor) {
  const auto found = std::ranges::find_if(sink, [&](const WeightTarget& target) {
    return tensor.starts_with(target.prefix) && target.weights->has(tensor.substr(target.prefix.size()));
  });
  return found == sink.end() ? nullptr : &*found;
}

std::size_t largest_slice(const Manifest& manifest) {
  std::size_t largest = 1;
  for (const auto& slices : manifest.buckets) {
    for (const Slice& slice : slices) largest = std::max(largest, slice.bytes);
  }
  return largest;
}

}  // namespace

SliceConsumer consumer_for(const WeightSink& sink) {
  return {[sink](const Slice& slice) { return target_of(sink, slice.tensor) != nullptr; },
          [sink](const Slice& slice, std::span<const std::byte> bytes) {
            const WeightTarget& target = *target_of(sink, slice.tensor);
            target.weights->store(slice.tensor.substr(target.prefix.size()), slice.dtype, slice.tensor_offset, bytes);
          }};
}

Transfer::Transfer(ucx::Worker& worker, Manifest manifest, SliceConsumer consumer, double deadline_seconds)
    : manifest_(std::move(manifest)),
      consumer_(std::move(consumer)),
      deadline_seconds_(deadline_seconds),
      buffer_(largest_slice(manifest_)),
      source_(worker, manifest_.worker, manifest_.source) {}

std::optional<std::size_t> Transfer::next_bucket() {
  for (; next_ < manifest_.buckets.size(); ++next_) {
    if (std::ranges::any_of(manifest_.buckets[next_], consumer_.wants)) return next_;
  }
  return std::nullopt;
}

void Transfer::pull(const OpenBucket& bucket) {
  const std::vector<Slice>& slices = manifest_.buckets.at(next_++);
  for (std::size_t i = 0; i < slices.size(); ++i) {
    const Slice& slice = slices[i];
    if (!consumer_.wants(slice)) continue;
    const auto piece = buffer_.bytes().first(slice.bytes);
    source_.read(bucket.key, bucket.address + slice.bucket_offset, piece, deadline_seconds_);
    if (checksum(piece) != bucket.checksums.at(i)) {
      throw Error("{} of version {} arrived damaged from {}", slice.tensor, manifest_.version, manifest_.source);
    }
    consumer_.store(slice, piece);
    bytes_pulled_ += slice.bytes;
  }
}

}  // namespace troupe
