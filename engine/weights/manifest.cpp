#include <algorithm>
#include <utility>

#include <troupe/engine/weights/manifest.hpp>
#include <troupe/io/arithmetic.hpp>
#include <troupe/io/hash.hpp>
#include <troupe/io/limits.hpp>
#include <troupe/kernels/gpu/memory.hpp>
#include <troupe/kernels/layouts.hpp>

namespace troupe {
namespace {

// Slices start at multiples of this, so none splits an element.
constexpr std::size_t alignment = 8;
// A receiver checks and stores a slice while it is in the cache.
constexpr std::size_t usual_slice_bytes = std::size_t{256} << 10, max_slice_bytes = std::size_t{4} << 20;
constexpr std::size_t gpu_slice_bytes = std::size_t{8} << 20;
// With slices of the usual size, that is 8 TiB.
constexpr std::size_t max_slices = (std::size_t{1} << 25) / budget_divisor;
constexpr std::size_t max_bucket_bytes = std::size_t{4} << 30;

/// Returns a slice's size. Where it can, a slice has whole panels of a matrix, which a sampler packs fastest.
std::size_t slice_bytes(const TensorInfo& tensor) {
  if (tensor.shape.size() < 2 || tensor.bytes == 0) return usual_slice_bytes;
  const std::int64_t rows = tensor.window().rows;
  ensure(rows > 0 && std::cmp_less_equal(rows, tensor.bytes), "each row of a manifest's matrix has bytes");
  const std::size_t panel = std::min(tensor.bytes / rows, max_slice_bytes) * panel_width;
  return panel > max_slice_bytes ? max_slice_bytes : std::max<std::size_t>(1, usual_slice_bytes / panel) * panel;
}

std::size_t stride_of(const Manifest& manifest, const TensorInfo& tensor) {
  return manifest.origin == Origin::host ? slice_bytes(tensor) : gpu_slice_bytes;
}

/// Refuses a manifest whose layout would be too large to hold, before any of that is made.
void check_slices(const Manifest& manifest, std::size_t bucket_bytes) {
  std::size_t slices = 0;
  for (const TensorInfo& tensor : manifest.tensors) {
    // A slice ends with its stride, its bucket or its tensor.
    slices += tensor.bytes / stride_of(manifest, tensor) + tensor.bytes / bucket_bytes + 2;
    if (slices > max_slices) {
      throw Error("the weights come to over {} slices in buckets of {} bytes. Raise sync.bucket_mib", max_slices,
                  manifest.bucket_bytes);
    }
  }
}

}  // namespace

std::uint64_t Manifest::checksum_of(std::span<const std::byte> bytes) const {
  return origin == Origin::gpu_buckets ? gpu::checksum(bytes) : checksum(bytes);
}

BucketLayout lay_out(const Manifest& manifest) {
  const std::size_t size = manifest.bucket_bytes / alignment * alignment;
  ensure(size > 0, "a bucket holds an element");
  ensure(size <= max_bucket_bytes, "a bucket has at most 4 GiB");
  ensure(manifest.origin <= Origin::gpu_buckets, "a manifest's origin is known");
  ensure(std::ranges::is_sorted(manifest.source_starts), "a manifest's sources are in order");
  check_slices(manifest, size);
  BucketLayout buckets;
  std::size_t used = size;
  for (std::size_t i = 0; i < manifest.tensors.size(); ++i) {
    const std::size_t bytes = manifest.tensors[i].bytes, stride = stride_of(manifest, manifest.tensors[i]);
    if (std::ranges::binary_search(manifest.source_starts, i)) used = size;
    for (std::size_t done = 0; done < bytes;) {
      if (used == size) {
        buckets.emplace_back();
        used = 0;
      }
      const std::size_t count = std::min({bytes - done, size - used, stride - done % stride});
      buckets.back().push_back({i, done, used, count});
      done += count;
      used += divide_up(count, alignment) * alignment;
    }
  }
  return buckets;
}

}  // namespace troupe
