#include <utility>

#include <ATen/ops/empty.h>

#include <troupe/io/arithmetic.hpp>
#include <troupe/kernels/attention/attention.hpp>
#include <troupe/kernels/attention/cpu/loops.hpp>
#include <troupe/kernels/support.hpp>

namespace troupe {
namespace {

/// The row without the pages that its window has passed, and the tokens of its first page that it has passed too.
std::pair<PagedRow, std::size_t> in_window(PagedRow row, std::int64_t window) {
  auto passed = static_cast<std::int32_t>(std::max<std::int64_t>(0, row.prefix.length + row.own.length - window));
  if (passed >= row.prefix.length) passed -= std::exchange(row.prefix, {}).length;
  PageRun& first = row.prefix.length > 0 ? row.prefix : row.own;
  first.first += passed / page_tokens;
  first.length -= passed / page_tokens * page_tokens;
  return {row, passed % page_tokens};
}

at::Tensor attend(const at::Tensor& qkv, const KvPages& cache, const PagedBatch& batch, HeadShape shape,
                  std::int64_t window) {
  TORCH_CHECK(qkv.size(0) == std::ssize(batch.rows) && qkv.size(1) == shape.qkv_width(), "paged_attention needs [",
              batch.rows.size(), ", ", shape.qkv_width(), "], got ", qkv.sizes());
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
  const auto attend = [&](std::size_t index) {
    const auto first = static_cast<std::int64_t>(index) * batch_of_tasks;
    for (auto task = first; task < std::min(tasks, first + batch_of_tasks); ++task) {
      const std::int64_t head = task / rows, row = task % rows;
      const auto [seen, passed] = in_window(batch.rows[row], window);
      cpu::paged_attention({.queries = in + row * width + head * group * dim,
                            .keys = keys + head * head_stride,
                            .values = values + head * head_stride,
                            .page_stride = static_cast<std::size_t>(page_stride),
                            .heads = static_cast<std::size_t>(group),
                            .head_dim = static_cast<std::size_t>(dim),
                            .page_table = batch.page_table,
                            .row = seen,
                            .passed = passed,
                            .output = out + (row * shape.heads + head * group) * dim});
    }
  };
  for_each_index(divide_up(tasks, batch_of_tasks), attend, 1);
  return output;
}

Implementation choose_for(HeadShape shape, const at::TensorOptions& options) {
  return choose(gpu::Op::paged_attention, options,
                {.cpu = options.dtype() == at::kFloat && shape.head_dim % 2 == 0,
                 .gpu = shape.head_dim <= gpu::max_paged_head_dim});
}

}  // namespace

std::vector<KvPages> make_kv_pages(std::int64_t layers, std::int64_t pages, HeadShape shape,
                                   const at::TensorOptions& options) {
  std::vector<KvPages> all;
  if (!options.device().is_cpu()) {
    for (const at::Tensor& layer :
         at::empty({layers, 2, pages, page_tokens, shape.kv_heads, shape.head_dim}, options).unbind()) {
      all.push_back({layer[0].permute({0, 2, 3, 1}), layer[1].transpose(1, 2)});
    }
    return all;
  }
  // A page's layers lie together, so that a short run touches only the front of the memory.
  for (const at::Tensor& layer :
       at::empty({pages, layers, 2, shape.kv_heads, page_tokens * shape.head_dim}, options).unbind(1)) {
    all.push_back({layer.select(1, 0).unflatten(2, {shape.head_dim, page_tokens}),
                   layer.select(1, 1).unflatten(2, {page_tokens, shape.head_dim})});
  }
  return all;
}

bool has_gpu_paged_attention(HeadShape shape, const at::TensorOptions& options) {
  return choose_for(shape, options) == Implementation::gpu;
}

PagedAttention plan_paged_attention(const PagedBatch& batch, HeadShape shape, const at::TensorOptions& options,
                                    std::int64_t window) {
  const Implementation chosen = choose_for(shape, options);
  if (chosen == Implementation::gpu) {
    return gpu::plan_paged_attention(batch, shape, options.device(), has_flash_attention(shape, options), window);
  }
  return [=, &batch](const at::Tensor& qkv, const KvPages& cache) {
    return (chosen == Implementation::cpu ? attend : plain::paged_attention)(qkv, cache, batch, shape, window);
  };
}

}  // namespace troupe
