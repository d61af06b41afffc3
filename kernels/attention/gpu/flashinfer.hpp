#pragma once

#include <troupe/kernels/attention/attention.hpp>

namespace troupe::gpu {

/// Paged attention through FlashInfer, for a batch of so many rows. It reads the pages that neighbouring rows share
/// once for all of them, and cuts long rows into chunks, so that none holds up the step.
///
/// The launches depend only on the number of rows, and the plan is data, so one graph serves any batch of that size.
class ChunkedAttention {
 public:
  /// Whether FlashInfer is compiled for such heads.
  static bool fits(HeadShape shape, const at::TensorOptions& options);

  ChunkedAttention(std::int64_t rows, HeadShape shape, at::Device device);

  /// A plan has this many words. One that is all zeros attends to nothing.
  std::int64_t words() const;
  /// There may be fewer `rows` than it was made for. One that has no token of its own only pads the batch.
  std::vector<std::int32_t> plan(std::span<const PagedRow> rows, std::span<const std::int32_t> page_table) const;
  /// The rows' own keys and values must be in the cache. `batch.chunks` is the plan.
  at::Tensor attend(const at::Tensor& qkv, const KvPages& cache, const PagedRows& batch) const;

 private:
  std::int64_t rows_;
  HeadShape shape_;
  /// One chunk can have `max_sharing_` rows. The other two count the chunks that each of the two launches has room for.
  std::int64_t max_sharing_, shared_chunks_, own_chunks_;
};

}  // namespace troupe::gpu
