#include <cstring>

#include <ATen/ops/empty.h>

#include <troupe/kernels/attention/gpu/flashinfer.hpp>
#include <troupe/kernels/gpu/support.hpp>

namespace troupe::gpu {
namespace {

using simt::ChunkAttention;
using Row = simt::MergeChunks::Row;

constexpr std::int64_t words_per_row = sizeof(Row) / sizeof(std::int32_t);

std::int64_t table_words(std::int64_t chunks) { return ChunkAttention::columns * (chunks + 1); }

/// Consecutive rows, and tokens that all of them attend to.
struct Task {
  std::int32_t first_row, rows;
  PageRun run;
};

/// Returns what a row may share with its neighbours: its prefix, or without one the whole pages before its last token.
PageRun lead_of(const PagedRow& row) {
  if (row.prefix.length > 0 || row.own.length == 0) return row.prefix;
  return {row.own.first, (row.own.length - 1) / page_tokens * page_tokens};
}

/// Divides the batch's attention into what rows share, and what is left to each.
std::array<std::vector<Task>, 2> tasks_of(std::span<const PagedRow> rows, std::span<const std::int32_t> page_table,
                                          std::int64_t max_sharing) {
  const auto pages_of = [&](PageRun run) { return page_table.subspan(run.first, divide_up(run.length, page_tokens)); };
  std::vector<Task> shared, own;
  for (std::int32_t first = 0, end = 0; first < std::ssize(rows); first = end) {
    PageRun lead = lead_of(rows[first]);
    const bool is_prefix = rows[first].prefix.length > 0;
    for (end = first + 1; end < std::min(std::ssize(rows), first + max_sharing); ++end) {
      const PageRun other = lead_of(rows[end]);
      const std::span pages = pages_of(lead);
      const auto same = static_cast<std::int32_t>(std::ranges::mismatch(pages, pages_of(other)).in1 - pages.begin());
      const std::int32_t common = std::min(same * page_tokens, lead.length);
      // A prefix may end within a page, so it is shared whole or not at all.
      const bool joins = is_prefix ? common == lead.length && other.length == lead.length
                                   : common > 0 && (end == first + 1 || 2 * common >= lead.length);
      if (!joins || is_prefix != (rows[end].prefix.length > 0)) break;
      lead.length = common;
    }
    if (is_prefix || end > first + 1) shared.push_back({first, end - first, lead});
    const std::int32_t taken = is_prefix || end == first + 1 ? 0 : lead.length;
    for (std::int32_t row = first; row < end; ++row) {
      const PageRun left{rows[row].own.first + taken / page_tokens, rows[row].own.length - taken};
      if (left.length > 0) own.push_back({row, 1, left});
    }
  }
  return {shared, own};
}

/// Cuts the tasks into at most `chunks`, of which all but each task's last are equally long. It notes each row's parts,
/// which follow the `parts` that there are so far.
void fill_table(std::int32_t* table, std::int64_t chunks, std::int64_t spare_chunks, std::span<const Task> tasks,
                simt::MergeChunks::Parts Row::* kind, std::span<Row> rows, std::int32_t& parts) {
  // With fewer, a block would spend most of its time on its start and its end.
  constexpr std::int64_t min_pages = 8;
  std::int64_t pages = 0;
  for (const Task& task : tasks) pages += divide_up(task.run.length, page_tokens);
  const auto length = static_cast<std::int32_t>(std::max(min_pages, divide_up(pages, spare_chunks)) * page_tokens);
  const auto column = [&](ChunkAttention::Column which) { return table + which * (chunks + 1); };
  std::int32_t chunk = 0;
  for (const auto& [first_row, count, run] : tasks) {
    for (std::int32_t row = 0; row < count; ++row)
      rows[first_row + row].*kind = {parts + row, static_cast<std::int32_t>(divide_up(run.length, length)), count};
    for (std::int32_t done = 0; done < run.length; done += length, parts += count, ++chunk) {
      column(ChunkAttention::first_row)[chunk] = first_row;
      column(ChunkAttention::rows)[chunk] = count;
      column(ChunkAttention::first_entry)[chunk] = run.first + done / page_tokens;
      column(ChunkAttention::tokens)[chunk] = std::min(length, run.length - done);
      column(ChunkAttention::first_part)[chunk] = parts;
      column(ChunkAttention::index)[chunk] = chunk;
      reinterpret_cast<bool*>(column(ChunkAttention::is_used))[chunk] = true;
    }
    std::int32_t& end = column(ChunkAttention::first_entry)[chunks];
    end = std::max(end, run.first + static_cast<std::int32_t>(divide_up(run.length, page_tokens)));
  }
}

}  // namespace

bool ChunkedAttention::fits(HeadShape shape, const at::TensorOptions& options) {
  return options.dtype() == at::kBFloat16 && shape.heads <= ChunkAttention::few_queries * shape.kv_heads &&
         (shape.head_dim == 64 || shape.head_dim == 128 || shape.head_dim == 256);
}

ChunkedAttention::ChunkedAttention(std::int64_t rows, HeadShape shape, at::Device device)
    : rows_(rows), shape_(shape), max_sharing_(ChunkAttention::many_queries * shape.kv_heads / shape.heads) {
  // Beyond a chunk for each row, there are enough for a few blocks on each multiprocessor. In a large batch, a row's
  // own pages get enough more that no chunk is longer than the mean row.
  const std::int64_t filling = divide_up(4 * std::int64_t{info(device).multiprocessors}, shape.kv_heads);
  shared_chunks_ = rows + filling;
  own_chunks_ = rows + std::max(rows, filling);
}

std::int64_t ChunkedAttention::words() const {
  return table_words(shared_chunks_) + table_words(own_chunks_) + rows_ * words_per_row;
}

std::vector<std::int32_t> ChunkedAttention::plan(std::span<const PagedRow> rows,
                                                 std::span<const std::int32_t> page_table) const {
  const auto [shared, own] = tasks_of(rows, page_table, max_sharing_);
  std::vector<std::int32_t> all(words());
  std::vector<Row> by_row(rows_);
  std::int32_t parts = 0;
  fill_table(all.data(), shared_chunks_, shared_chunks_ - rows_, shared, &Row::shared, by_row, parts);
  fill_table(&all[table_words(shared_chunks_)], own_chunks_, own_chunks_ - rows_, own, &Row::own, by_row, parts);
  std::memcpy(&all[words() - rows_ * words_per_row], by_row.data(), by_row.size() * sizeof(Row));
  return all;
}

at::Tensor ChunkedAttention::attend(const at::Tensor& qkv, const KvPages& cache, const PagedRows& batch) const {
  TORCH_CHECK(qkv.size(0) == rows_ && batch.chunks.numel() == words(), "FlashInfer's plan is for another batch");
  const std::int64_t max_parts = rows_ + (shared_chunks_ - rows_) * std::min(rows_, max_sharing_) + own_chunks_;
  const auto parts = at::empty({max_parts, shape_.heads, shape_.head_dim}, qkv.options());
  const auto log2_sums = at::empty({max_parts, shape_.heads}, qkv.options().dtype(at::kFloat));
  auto output = at::empty({rows_, shape_.heads * shape_.head_dim}, qkv.options());
  const Launch launch(qkv);
  const auto* table = launch.address<const std::int32_t>(batch.chunks);
  for (const auto& [chunks, max_queries] : {std::pair(shared_chunks_, int{ChunkAttention::many_queries}),
                                            std::pair(own_chunks_, int{ChunkAttention::few_queries})}) {
    driver()->launch(
        qkv.device(),
        ChunkAttention{launch.address<void>(qkv), launch.address<void>(cache.keys.permute({0, 3, 1, 2})),
                       launch.address<void>(cache.values.transpose(1, 2)),
                       launch.address<const std::int32_t>(batch.page_table), table, parts.data_ptr(),
                       launch.floats(log2_sums), static_cast<int>(chunks), max_queries, static_cast<int>(shape_.heads),
                       static_cast<int>(shape_.kv_heads), static_cast<int>(shape_.head_dim)});
    table += table_words(chunks);
  }
  launch(simt::MergeChunks{{},
                           launch.values(parts),
                           launch.values(output),
                           launch.floats(log2_sums),
                           reinterpret_cast<const Row*>(table),
                           rows_,
                           shape_.heads,
                           shape_.head_dim});
  return output;
}

}  // namespace troupe::gpu
