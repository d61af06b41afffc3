#pragma once

#include <cstdint>
#include <limits>
#include <vector>

#include <troupe/engine/sources/layout.hpp>
#include <troupe/engine/sources/row_store.hpp>

namespace troupe {

/// Reads and checks every row of the files, on several cores and with no need for the model, and keeps the first
/// `max_rows`. Throws InputError for the first row that is bad.
RowStore read_rows(const std::vector<fs::path>& files, const RunConfig& config, const RowNeeds& needs,
                   std::int64_t max_rows = std::numeric_limits<std::int64_t>::max());

}  // namespace troupe
