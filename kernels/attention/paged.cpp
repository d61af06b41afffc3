#include <algorithm>
#include <memory>

#include <ATen/ops/empty.h>

#include <troupe/io/arithmetic.hpp>
#include <troupe/kernels/attention/attention.hpp>
#include <troupe/kernels/attention/cpu/loops.hpp>
#include <troupe/kernels/support.hpp>

namespace troupe {
namespace {

/// Appends the pages that the row's window reaches. Returns the tokens of the first that it has passed.
std::size_t add_pages(std::vector<cpu::PageSpan>& pages, const PagedBatch& batch, const PagedRow& row,
                      std::int64_t window) {
  auto passed = static_cast<std::int32_t>(std::max<std::int64_t>(0, row.prefix.length + row.own.length - window));
  std::int32_t position = 0;
  for (const PageRun& run : {row.prefix, row.own}) {
    for (std::int32_t done = 0; done < run.length; done += page_tokens) {
      const std::int32_t tokens = std::min(page_tokens, run.length - done);
      if (position == 0 && passed >= tokens) {
        passed -= tokens;
        continue;
      }
      pages.push_back({batch.page_table[run.first + done / page_tokens], tokens, position});
      position += tokens;
    }
  }
  return passed;
}

/// Neighbouring rows that begin with the same pages attend to those together: a group's completions to their prompt,
/// and the tokens of a prompt to what precedes them.
class CpuPlan {
 public:
  CpuPlan(const PagedBatch& batch, HeadShape shape, std::int64_t window)
      : batch_(batch), shape_(shape), pages_(batch.rows.size()) {
    // More queries than these gain nothing, and their scores would leave the cache.
    constexpr std::int64_t max_queries = 24;
    const std::int64_t max_rows = max_queries * shape.kv_heads / shape.heads;
    for (std::int64_t row = 0; row < std::ssize(pages_); ++row) {
      const std::size_t passed = add_pages(pages_[row], batch, batch.rows[row], window);
      rows_.push_back({pages_[row], passed});
      if (row > 0 && runs_.back().rows < max_rows && joins(runs_.back(), pages_[row])) continue;
      runs_.push_back({row, 1, pages_[row].size()});
    }
  }

  at::Tensor attend(const at::Tensor& qkv, const KvPages& cache) const {
    TORCH_CHECK(qkv.size(0) == std::ssize(rows_) && qkv.size(1) == shape_.qkv_width(), "paged_attention needs [",
                rows_.size(), ", ", shape_.qkv_width(), "], got ", qkv.sizes());
    const auto input = qkv.contiguous();
    store(input, cache);
    const std::int64_t dim = shape_.head_dim, group = shape_.heads / shape_.kv_heads;
    auto output = at::empty({qkv.size(0), shape_.heads * dim}, qkv.options());
    const auto attend_run = [&](std::size_t task) {
      const Run& run = runs_[task % runs_.size()];
      const auto head = static_cast<std::int64_t>(task / runs_.size());
      cpu::paged_attention({.queries = input.const_data_ptr<float>() + run.first * qkv.size(1) + head * group * dim,
                            .keys = cache.keys.const_data_ptr<float>() + head * dim * page_tokens,
                            .values = cache.values.const_data_ptr<float>() + head * dim * page_tokens,
                            .output = output.data_ptr<float>() + run.first * output.size(1) + head * group * dim,
                            .query_stride = static_cast<std::size_t>(qkv.size(1)),
                            .output_stride = static_cast<std::size_t>(output.size(1)),
                            .page_stride = static_cast<std::size_t>(cache.keys.stride(0)),
                            .heads = static_cast<std::size_t>(group),
                            .head_dim = static_cast<std::size_t>(dim),
                            .rows = std::span(rows_).subspan(run.first, run.rows),
                            .shared = run.shared});
    };
    for_each_index(runs_.size() * shape_.kv_heads, attend_run, 1);
    return output;
  }

 private:
  struct Run {
    std::int64_t first, rows;
    std::size_t shared;
  };

  /// Adds the next row to the run, unless its rows would then lose most of the pages that they share.
  bool joins(Run& run, std::span<const cpu::PageSpan> pages) const {
    const std::span common = std::span(pages_[run.first]).first(run.shared);
    const auto shared = static_cast<std::size_t>(std::ranges::mismatch(common, pages).in1 - common.begin());
    if (shared == 0 || (run.rows > 1 && 2 * shared < run.shared)) return false;
    run = {run.first, run.rows + 1, shared};
    return true;
  }

  void store(const at::Tensor& qkv, const KvPages& cache) const {
    const std::int64_t width = qkv.size(1), dim = shape_.head_dim, page_stride = cache.keys.stride(0);
    const auto* in = qkv.const_data_ptr<float>();
    auto *keys = cache.keys.data_ptr<float>(), *values = cache.values.data_ptr<float>();
    parallel_rows(qkv.size(0), shape_.kv_heads * dim * page_tokens, [&](std::int64_t row) {
      const PageRun& own = batch_.rows[row].own;
      const std::int64_t slot = (own.length - 1) % page_tokens;
      const std::int64_t page = batch_.page_table[own.first + (own.length - 1) / page_tokens];
      for (std::int64_t head = 0; head < shape_.kv_heads; ++head) {
        const float* key = in + row * width + (shape_.heads + head) * dim;
        const std::int64_t base = page * page_stride + head * dim * page_tokens;
        for (std::int64_t d = 0; d < dim; ++d) keys[base + d * page_tokens + slot] = key[d];
        std::copy_n(key + shape_.kv_heads * dim, dim, values + base + slot * dim);
      }
    });
  }

  const PagedBatch& batch_;
  HeadShape shape_;
  std::vector<std::vector<cpu::PageSpan>> pages_;
  std::vector<cpu::SeenPages> rows_;
  std::vector<Run> runs_;
};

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
    return gpu::plan_paged_attention(batch, shape, options.device(),
                                     {has_flash_attention(shape, options), gpu::has_flashinfer(shape, options)},
                                     window);
  }
  if (chosen == Implementation::cpu)
    return std::bind_front(&CpuPlan::attend, std::make_shared<CpuPlan>(batch, shape, window));
  return [=, &batch](const at::Tensor& qkv, const KvPages& cache) {
    return plain::paged_attention(qkv, cache, batch, shape, window);
  };
}

}  // namespace troupe
