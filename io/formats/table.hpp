#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include <troupe/io/formats/spelling.hpp>
#include <troupe/io/formats/text_reader.hpp>

/// These functions read files of rows: Parquet, JSON Lines, a JSON array, and CSV. Each reader gives a row as the text
/// of a JSON object and leaves it unparsed, so that other threads can do that. All throw InputError.
namespace troupe {

/// Where a row stands in its file, from 1. Each is 0 in a format where it would not help.
struct RowPlace {
  std::size_t line = 0, row = 0;

  /// Returns a text such as "file, line N".
  std::string in(std::string_view file) const;
};

using RowVisitor = std::function<void(std::string_view object, RowPlace place)>;

/// The columns that the caller looks for.
struct Columns {
  /// The CSV reader finds the header by these names.
  std::vector<std::string> names;
  /// Whether the other columns are needed too. If not, the Parquet reader leaves them unread, and gives them as null.
  bool others = true;
};

/// Reads a file of rows. It recognizes CSV by the file's extension, and the other formats by their first bytes.
void read_table(const fs::path& path, const Columns& columns, const RowVisitor& visit);

void read_json_lines(TextReader& text, const RowVisitor& visit);
void read_json_array(TextReader& text, const RowVisitor& visit);
/// Reads Parquet, Arrow's own two formats or CSV. A cell of CSV is a string, or null if it is empty.
void read_through_arrow(const fs::path& path, const Columns& columns, const RowVisitor& visit);

inline bool is_csv(const fs::path& path) {
  return same_name(path.extension().string(), ".csv") || same_name(path.extension().string(), ".tsv");
}

}  // namespace troupe
