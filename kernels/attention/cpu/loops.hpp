#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include <troupe/kernels/layouts.hpp>

/// These single-threaded SIMD loops compute attention in float32.
namespace troupe::cpu {

/// The first `tokens` of a page, which stand at `position` among those that a row attends to.
struct PageSpan {
  std::int32_t page, tokens, position;

  bool operator==(const PageSpan&) const = default;
};

/// The pages that a row attends to. Its window leaves out the first `passed` tokens of the first page.
struct SeenPages {
  std::span<const PageSpan> pages;
  std::size_t passed;
};

/// The query heads that share one KV head, for consecutive rows whose first `shared` pages are the same.
struct PagedQueries {
  const float* queries;  // [heads, head_dim] of the first row
  const float* keys;     // this KV head in page 0: [head_dim, page_tokens]
  const float* values;   // this KV head in page 0: [page_tokens, head_dim]
  float* output;         // [heads, head_dim] of the first row
  std::size_t query_stride, output_stride, page_stride, heads, head_dim;
  std::span<const SeenPages> rows;
  std::size_t shared;
};
/// A row's sums run in the order of its tokens, so its result does not depend on the rows beside it.
void paged_attention(const PagedQueries& run);

/// A segment that all rows of a run attend to.
struct Ancestor {
  std::size_t first_row, rows;
  /// This many tokens lie between the ancestor's end and the start of the run's segments.
  std::size_t distance;
  /// The run adds its terms of this segment's gradient to the rows from here on, which no other run writes.
  std::size_t first_sum;
};

/// The query heads that share one KV head, for consecutive rows whose segments have the same parent. Each pointer is to
/// the forest's first row.
struct ForestQueries {
  const float* queries;
  const float *keys, *values;  // [rows, head_dim]
  float* output;
  float* log_sums;                          // [rows, heads]
  std::span<const std::int32_t> positions;  // Each row has a position in its own segment.
  std::size_t query_stride, output_stride, heads, head_dim, window;
  std::size_t first_row, rows;
  std::span<const Ancestor> ancestors;  // They are listed from the root down.
};
/// It may round a row's sums differently in another forest.
void forest_attention(const ForestQueries& run);

/// Each gradient has the layout of its values. Those of the keys and the values are added to.
struct ForestGradients {
  const float* output;
  float *queries, *keys, *values;
};
void forest_attention_backward(const ForestQueries& run, const ForestGradients& gradients);

}  // namespace troupe::cpu
