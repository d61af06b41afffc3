#pragma once

#include <algorithm>
#include <cstdint>

#include <troupe/io/formats/wire.hpp>

namespace troupe {

/// A rectangle of a matrix. A vector counts as one column, and all axes before the last count as rows.
struct Window {
  std::int64_t row = 0, rows = 0, column = 0, columns = 0;

  std::int64_t elements() const { return rows * columns; }
  /// Returns the part that lies in `other` too, which may have no elements.
  Window within(const Window& other) const {
    const std::int64_t top = std::max(row, other.row), left = std::max(column, other.column);
    return {top, std::max(top, std::min(row + rows, other.row + other.rows)) - top, left,
            std::max(left, std::min(column + columns, other.column + other.columns)) - left};
  }
  bool operator==(const Window&) const = default;

  TROUPE_WIRE(row, rows, column, columns)
};

/// Takes `count` of the elements of `packed`, row after row from `first` on, and finds those that lie in `other` too.
/// Calls visit(index, place, length) for each run of them: `index` counts from `first`, and `place` from the corner of
/// `other`, whose rows are `stride` apart.
template <class Visit>
void for_each_run(const Window& packed, std::int64_t first, std::int64_t count, const Window& other,
                  std::int64_t stride, const Visit& visit) {
  const std::int64_t width = packed.columns, above = other.row - packed.row, left = other.column - packed.column;
  const std::int64_t begin = std::max(first, above * width),
                     end = std::min(first + count, (above + other.rows) * width);
  if (begin >= end) return;
  if (left == 0 && width == other.columns && width == stride) {
    return visit(begin - first, begin - above * width, end - begin);
  }
  for (std::int64_t row = begin / width; row * width < end; ++row) {
    const std::int64_t start = row * width, from = std::max({begin, start, start + left});
    const std::int64_t to = std::min({end, start + width, start + left + other.columns});
    if (from < to) visit(from - first, (row - above) * stride + from - start - left, to - from);
  }
}

}  // namespace troupe
