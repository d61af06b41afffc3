#include <ATen/ops/empty.h>

#include <troupe/kernels/attention/gpu/flash.hpp>
#include <troupe/kernels/attention/gpu/flashinfer.hpp>

namespace troupe::gpu {
namespace {

/// Returns the keys and the values as [slots, kv_heads, head_dim], which is how a GPU's cache lies in memory.
std::array<at::Tensor, 2> slots_of(const KvPages& cache, HeadShape shape) {
  return {cache.keys.permute({0, 3, 1, 2}).view({-1, shape.kv_heads, shape.head_dim}),
          cache.values.transpose(1, 2).view({-1, shape.kv_heads, shape.head_dim})};
}

simt::PagedProblem problem_of(const at::Tensor& qkv, const KvPages& cache, const PagedRows& batch, HeadShape shape,
                              std::int64_t window) {
  static_assert(sizeof(PagedRow) == 4 * sizeof(std::int32_t) &&
                max_paged_head_dim <= simt::PagedAttention<3>::max_head_dim);
  TORCH_CHECK(qkv.size(0) == batch.rows.size(0) && qkv.size(1) == shape.qkv_width(), "paged_attention needs [",
              batch.rows.size(0), ", ", shape.qkv_width(), "], got ", qkv.sizes());
  const Launch launch(qkv);
  const auto [keys, values] = slots_of(cache, shape);
  return {launch.values(qkv),
          launch.values(keys),
          launch.values(values),
          launch.address<const PagedRow>(batch.rows),
          launch.address<const std::int32_t>(batch.page_table),
          qkv.size(0),
          static_cast<int>(shape.heads),
          static_cast<int>(shape.kv_heads),
          static_cast<int>(shape.head_dim),
          static_cast<int>(window)};
}

template <class Kernel>
at::Tensor attend_by(const at::Tensor& qkv, const simt::PagedProblem& problem) {
  // The splits give enough blocks for a few on each multiprocessor.
  constexpr std::int64_t max_splits = 32, blocks_each = 3;
  Kernel kernel{problem, /*splits=*/1};
  const std::int64_t wanted = blocks_each * info(qkv.device()).multiprocessors, queries = problem.count * problem.heads;
  kernel.splits =
      static_cast<int>(std::clamp<std::int64_t>(wanted / std::max<std::int64_t>(1, kernel.blocks()), 1, max_splits));

  const auto floats = qkv.options().dtype(at::kFloat);
  const auto parts = at::empty({queries, kernel.splits, 2}, floats);
  const auto mixed = at::empty({queries, kernel.splits, problem.head_dim}, floats);
  auto output = at::empty({problem.count, std::int64_t{problem.heads} * problem.head_dim}, qkv.options());
  const Launch launch(qkv);
  kernel.parts = launch.address<simt::AttentionPart>(parts);
  kernel.mixed = launch.floats(mixed);
  launch(kernel);
  launch(simt::MergeSplits{
      {}, kernel.parts, kernel.mixed, launch.values(output), queries, kernel.splits, problem.head_dim});
  return output;
}

at::Tensor attend(const at::Tensor& qkv, const KvPages& cache, const PagedRows& batch, HeadShape shape,
                  std::int64_t window) {
  if (batch.chunks.defined() && window == no_window)
    return ChunkedAttention(qkv.size(0), shape, qkv.device()).attend(qkv, cache, batch);
  using Narrow = simt::PagedAttention<1>;
  const auto by_kernel =
      shape.head_dim <= Narrow::max_head_dim ? attend_by<Narrow> : attend_by<simt::PagedAttention<3>>;
  return by_kernel(qkv, problem_of(qkv, cache, batch, shape, window));
}

/// The stretches of a batch that have several rows of one sequence, and the slots that they attend to.
struct Prefill {
  Prefill(const PagedBatch& batch, at::Device device, std::int64_t window)
      : flash(/*causal=*/true, window), others(batch.rows) {
    std::vector<std::int64_t> own_rows, own_slots;
    for (std::size_t first = 0, end = 0; first < others.size(); first = end) {
      for (end = first + 1; end < others.size() && batch.rows[end].follows(batch.rows[end - 1]);) ++end;
      if (end - first == 1) continue;
      const auto& [prefix, own] = batch.rows[end - 1];
      const auto queries = static_cast<std::int64_t>(end - first);
      const std::int64_t length = prefix.length + own.length, keys = std::min(length, queries + window - 1);
      flash.add(queries, keys);
      for (std::int64_t position = length - keys; position < length; ++position) {
        const bool shared = position < prefix.length;
        const std::int64_t i = shared ? position : position - prefix.length;
        const std::int64_t page = batch.page_table[(shared ? prefix : own).first + i / page_tokens];
        own_slots.push_back(page * page_tokens + i % page_tokens);
      }
      for (std::size_t row = first; row < end; ++row) {
        own_rows.push_back(static_cast<std::int64_t>(row));
        others[row] = {};
      }
    }
    if (flash.empty()) return;
    flash.send_to(device);
    rows = upload<std::int64_t>(own_rows, at::kLong, device);
    slots = upload<std::int64_t>(own_slots, at::kLong, device);
  }

  Flash flash;
  at::Tensor rows, slots;
  /// These are the batch's rows, with padding in place of those that the prefill takes.
  std::vector<PagedRow> others;
};

}  // namespace

at::Tensor paged_attention(const at::Tensor& qkv, const KvPages& cache, const PagedRows& batch, HeadShape shape,
                           std::int64_t window) {
  Launch{qkv}(simt::StoreKv{{}, problem_of(qkv, cache, batch, shape, window)});
  return attend(qkv, cache, batch, shape, window);
}

bool has_flashinfer(HeadShape shape, const at::TensorOptions& options) {
  return ChunkedAttention::fits(shape, options) && runs(Op::flashinfer, options.device());
}

PagedAttention plan_paged_attention(const PagedBatch& batch, HeadShape shape, at::Device device,
                                    PagedLibraries libraries, std::int64_t window) {
  const auto uploaded = [&](std::span<const PagedRow> rows) { return upload(rows, at::kInt, device).view({-1, 4}); };
  const PagedRows all{uploaded(batch.rows), upload<std::int32_t>(batch.page_table, at::kInt, device)};
  auto prefill = libraries.flash ? std::make_shared<Prefill>(batch, device, window) : nullptr;
  if (prefill && prefill->flash.empty()) prefill.reset();
  PagedRows others{prefill ? uploaded(prefill->others) : all.rows, all.page_table};
  if (libraries.flashinfer && window == no_window) {
    const ChunkedAttention chunked(std::ssize(batch.rows), shape, device);
    others.chunks =
        upload<std::int32_t>(chunked.plan(prefill ? prefill->others : batch.rows, batch.page_table), at::kInt, device);
  }
  return [=](const at::Tensor& qkv, const KvPages& cache) {
    Launch{qkv}(simt::StoreKv{{}, problem_of(qkv, cache, all, shape, window)});
    at::Tensor output = attend(qkv, cache, others, shape, window);
    if (!prefill) return output;
    const auto [keys, values] = slots_of(cache, shape);
    const auto attended =
        prefill->flash.forward(split_rows(qkv, shape)[0].index_select(0, prefill->rows),
                               keys.index_select(0, prefill->slots), values.index_select(0, prefill->slots))[0];
    return output.index_copy_(0, prefill->rows, attended.flatten(1));
  };
}

}  // namespace troupe::gpu
