#include <vector>

#include <fmt/ranges.h>

#include <troupe/io/error.hpp>
#include <troupe/io/formats/as_written.hpp>
#include <troupe/io/formats/jsonl.hpp>
#include <troupe/io/formats/table.hpp>

namespace troupe {

const Json& JsonRow::field(const std::string& name, std::string_view mend) const {
  if (const auto found = value.find(name); found != value.end() && !found->is_null()) return *found;
  std::vector<std::string> present;
  for (const auto& [key, content] : value.items()) {
    if (!content.is_null()) present.push_back(to_text(key));
  }
  throw InputError("{}: the field \"{}\" is missing or null (the row has: {}). {}", where, name,
                   fmt::join(present, ", "), mend);
}

std::string JsonRow::field_as_written(const std::string& name, std::string_view mend) const {
  const Json& content = field(name, mend);
  if (content.is_string()) return content;
  if (content.is_structured()) {
    throw InputError("{}: the field \"{}\" is an {}. Make it a string or a number", where, name, content.type_name());
  }
  return json_as_written(parse_as_written(text, where).at(name));
}

void read_jsonl(const fs::path& path, const std::function<void(const JsonRow&)>& visit) {
  TextReader text(path);
  if (text.peek(4) == "PAR1")
    throw InputError("{} is Parquet. Save it as JSON Lines: one object per line", text.name());
  read_json_lines(text, [&](std::string_view object, RowPlace place) {
    visit({parse_json(json_as_written(parse_as_written(object, text.name(), place.line)), text.name(), place.line),
           object, place.in(text.name())});
  });
}

}  // namespace troupe
