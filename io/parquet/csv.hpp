#pragma once

#include <troupe/io/formats/table.hpp>

namespace troupe {

/// Reads a CSV file. A cell is a string, or null if it is empty. Throws InputError, naming the file and the line.
void read_csv(const fs::path& path, const Columns& columns, const RowVisitor& visit);

}  // namespace troupe
