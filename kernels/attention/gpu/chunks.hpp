#pragma once

#include <cstdint>

namespace troupe::simt {

/// One launch of FlashInfer's paged attention, in bfloat16 and without a mask. A chunk is some consecutive rows, whose
/// queries attend to some consecutive entries of the page table. It has a block for each KV head, which writes a part
/// for each of those rows.
struct ChunkAttention {
  /// A block has room for this many queries: `few_queries` for a row's own pages, and `many_queries` for pages that
  /// rows share.
  static constexpr int few_queries = 16, many_queries = 64;

  /// These are the columns of the table of chunks. `is_used` has a byte for each chunk. FlashInfer wants `index` to
  /// count up and `zero` to hold zeros. After the last chunk, `first_entry` has the size of the page table.
  enum Column : std::uint8_t { first_row, rows, first_entry, tokens, first_part, is_used, index, zero, columns };

  const void* qkv;            // [rows, heads + 2 * kv_heads, head_dim]
  const void *keys, *values;  // [pages, page_tokens, kv_heads, head_dim]
  const std::int32_t* page_table;
  const std::int32_t* table;  // [columns, chunks + 1]
  void* parts;                // [parts, heads, head_dim]
  float* log2_sums;           // [parts, heads]
  int chunks, max_queries, heads, kv_heads, head_dim;

  const std::int32_t* column(Column which) const { return table + std::int64_t{which} * (chunks + 1); }
};

}  // namespace troupe::simt
