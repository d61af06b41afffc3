#pragma once

#include <functional>
#include <string>
#include <string_view>

#include <troupe/io/formats/json.hpp>

namespace troupe {

/// One object of a JSON Lines file.
struct JsonRow {
  Json value;
  std::string_view text;
  std::string where;  // This reads "file, line N".

  /// Returns the field `name`. Throws InputError, listing the row's fields, if it is absent or null.
  const Json& field(const std::string& name, std::string_view mend) const;
  /// Returns a string's content, or a number or boolean exactly as the file spells it.
  std::string field_as_written(const std::string& name, std::string_view mend) const;
};

/// Calls `visit` for each line that is not blank. Throws InputError for a line that is not one JSON object.
void read_jsonl(const fs::path& path, const std::function<void(const JsonRow&)>& visit);

}  // namespace troupe
