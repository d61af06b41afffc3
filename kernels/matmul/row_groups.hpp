#pragma once

#include <vector>

#include <ATen/core/Tensor.h>

namespace troupe {

/// Consecutive rows that are multiplied by the matrix of one group.
struct GroupRows {
  std::int64_t group = 0, first = 0, count = 0;
};

/// Returns the rows of each group that has any, in parts of at most `limit`. It waits until the device has `ends`.
inline std::vector<GroupRows> rows_by_group(const at::Tensor& ends, std::int64_t limit = INT64_MAX) {
  const at::Tensor on_host = ends.cpu();
  std::vector<GroupRows> parts;
  for (std::int64_t group = 0, row = 0; group < on_host.numel(); ++group) {
    for (const std::int64_t end = on_host.const_data_ptr<std::int32_t>()[group]; row < end; row += parts.back().count)
      parts.push_back({group, row, std::min(limit, end - row)});
  }
  return parts;
}

}  // namespace troupe
