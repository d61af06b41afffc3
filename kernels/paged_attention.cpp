#include <atomic>

#include <troupe/kernels/cpu/simd.hpp>
#include <troupe/kernels/support.hpp>

namespace troupe {

at::Tensor paged_attention(const at::Tensor& qkv, const KvPages& cache, const PagedBatch& batch, HeadShape shape) {
  TORCH_CHECK(qkv.size(0) == std::ssize(batch.rows) && qkv.size(1) == shape.qkv_width(), "paged_attention needs [",
              batch.rows.size(), ", ", shape.qkv_width(), "], got ", qkv.sizes());
  if (!qkv.is_cpu() || qkv.scalar_type() != at::kFloat || shape.head_dim % 2 != 0) {
    return plain::paged_attention(qkv, cache, batch, shape);
  }

  const auto input = qkv.contiguous();
  const std::int64_t rows = qkv.size(0), width = qkv.size(1), dim = shape.head_dim;
  const std::int64_t head_stride = dim * page_tokens, page_stride = cache.keys.stride(0);
  const auto* in = input.const_data_ptr<float>();
  auto *keys = cache.keys.data_ptr<float>(), *values = cache.values.data_ptr<float>();

  parallel_rows(rows, shape.kv_heads * head_stride, [&](std::int64_t row) {
    const PageRun& own = batch.rows[row].own;
    const std::int64_t slot = (own.length - 1) % page_tokens;
    const std::int64_t page = batch.page_table[own.first + (own.length - 1) / page_tokens];
    for (std::int64_t head = 0; head < shape.kv_heads; ++head) {
      const float* key = in + row * width + (shape.heads + head) * dim;
      const std::int64_t base = page * page_stride + head * head_stride;
      for (std::int64_t d = 0; d < dim; ++d) keys[base + d * page_tokens + slot] = key[d];
      std::copy_n(key + shape.kv_heads * dim, dim, values + base + slot * dim);
    }
  });

  auto output = at::empty({rows, shape.heads * dim}, qkv.options());
  auto* out = output.data_ptr<float>();
  const std::int64_t group = shape.heads / shape.kv_heads, tasks = rows * shape.kv_heads;
  // Rows differ in length, so threads take work as they go. Neighbours share a prompt, which stays in their cache.
  constexpr std::int64_t batch_of_tasks = 4;
  std::atomic<std::int64_t> next = 0;
  at::parallel_for(0, tasks, batch_of_tasks, [&](std::int64_t, std::int64_t) {
    for (std::int64_t first = 0; (first = next.fetch_add(batch_of_tasks)) < tasks;) {
      for (auto task = first; task < std::min(tasks, first + batch_of_tasks); ++task) {
        const std::int64_t head = task / rows, row = task % rows;
        cpu::paged_attention({.queries = in + row * width + head * group * dim,
                              .keys = keys + head * head_stride,
                              .values = values + head * head_stride,
                              .page_stride = static_cast<std::size_t>(page_stride),
                              .heads = static_cast<std::size_t>(group),
                              .head_dim = static_cast<std::size_t>(dim),
                              .page_table = batch.page_table,
                              .row = batch.rows[row],
                              .output = out + (row * shape.heads + head * group) * dim});
      }
    }
  });
  return output;
}

}  // namespace troupe
