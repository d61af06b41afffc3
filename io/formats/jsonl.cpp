#include <vector>

#include <fmt/ranges.h>

#include <troupe/io/error.hpp>
#include <troupe/io/formats/jsonl.hpp>

namespace troupe {
namespace {

/// Finds the spelling of a top-level field's number, which a double would round or reformat.
class NumberFinder final : public Json::json_sax_t {
 public:
  explicit NumberFinder(std::string_view name) : name_(name) {}

  std::string found;

  bool number_float(double /*value*/, const std::string& spelling) override {
    if (depth_ == 1 && at_field_) found = spelling;
    return true;
  }
  bool key(std::string& key) override {
    at_field_ = key == name_;
    return true;
  }
  bool start_object(std::size_t /*size*/) override { return nest(1); }
  bool end_object() override { return nest(-1); }
  bool start_array(std::size_t /*size*/) override { return nest(1); }
  bool end_array() override { return nest(-1); }
  bool null() override { return true; }
  bool boolean(bool /*value*/) override { return true; }
  bool number_integer(number_integer_t /*value*/) override { return true; }
  bool number_unsigned(number_unsigned_t /*value*/) override { return true; }
  bool string(std::string& /*value*/) override { return true; }
  bool binary(binary_t& /*value*/) override { return true; }
  bool parse_error(std::size_t /*at*/, const std::string& /*token*/, const Json::exception& /*error*/) override {
    return false;
  }

 private:
  bool nest(int change) {
    depth_ += change;
    return true;
  }

  std::string_view name_;
  int depth_ = 0;
  bool at_field_ = false;
};

}  // namespace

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
  if (!content.is_number_float()) return content.dump();
  NumberFinder finder(name);
  Json::sax_parse(text, &finder);
  return finder.found;
}

void read_jsonl(const fs::path& path, const std::function<void(const JsonRow&)>& visit) {
  const std::string content = read_file(path), name = path.string();
  if (content.starts_with("PAR1")) throw InputError("{} is Parquet. Save it as JSON Lines: one object per line", name);
  // Old Macs end lines with a carriage return alone.
  const char line_end = content.find('\n') == std::string::npos ? '\r' : '\n';
  std::string_view rest = content;
  if (rest.starts_with("\xEF\xBB\xBF")) rest.remove_prefix(3);
  for (std::size_t number = 1; !rest.empty(); ++number) {
    const std::string_view line = rest.substr(0, rest.find(line_end));
    rest.remove_prefix(std::min(rest.size(), line.size() + 1));
    const auto start = line.find_first_not_of(" \t\r");
    if (start == std::string_view::npos) continue;
    const std::string where = fmt::format("{}, line {}", name, number);
    if (line[start] != '{' && line[start] != '\xFF' && line[start] != '\xFE') {
      throw InputError("{}: not a JSON object. Save the file as JSON Lines: one {{...}} per line", where);
    }
    visit({parse_json(line, name, number), line, where});
  }
}

}  // namespace troupe
