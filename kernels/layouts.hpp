#pragma once

#include <cstdint>
#include <limits>
#include <vector>

/// How batches and weights lie in memory. No tensors, so that schedulers and SIMD code can include it.
namespace troupe {

/// Output columns per panel of a packed matrix: two AVX-512 vectors.
inline constexpr std::int64_t panel_width = 32;

/// In int8, this many consecutive weights of one output share a scale.
inline constexpr std::size_t scale_depth = 64;

/// Tokens per page of the KV cache: one AVX-512 vector of keys per dimension.
inline constexpr std::int32_t page_tokens = 16;

/// A sliding window is the number of tokens that one attends to, itself included. No sequence fills this one.
inline constexpr std::int64_t no_window = std::numeric_limits<std::int32_t>::max();

/// The first `length` tokens of the pages that a page table lists from entry `first` on.
struct PageRun {
  std::int32_t first = 0, length = 0;
};

/// What one token attends to: a shared prefix, then its own sequence, whose last token it is.
struct PagedRow {
  PageRun prefix, own;

  /// Whether it is the next token of the same sequence.
  bool follows(const PagedRow& other) const {
    return own.first == other.own.first && own.length == other.own.length + 1;
  }
};

struct PagedBatch {
  std::vector<std::int32_t> page_table;
  std::vector<PagedRow> rows;
};

/// The rows of one prompt in a packed batch, followed at once by the rows of its completions. A completion attends
/// to the whole prompt and to itself.
struct PromptTree {
  std::int64_t prompt_length = 0;
  std::vector<std::int64_t> completion_lengths;
};

struct HeadShape {
  std::int64_t heads = 0, kv_heads = 0, head_dim = 0;

  /// Width of a row that holds queries, keys and values, in that order.
  std::int64_t qkv_width() const { return (heads + 2 * kv_heads) * head_dim; }
};

}  // namespace troupe
