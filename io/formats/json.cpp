#include <algorithm>
#include <set>
#include <vector>

#include <troupe/io/error.hpp>
#include <troupe/io/formats/json.hpp>

namespace troupe {
namespace {

// Copying and printing a value recurse, so unbounded nesting would overflow the stack.
constexpr int max_depth = 200;

/// The library's message without its error code and position.
std::string_view reason_of(const Json::exception& error) {
  const std::string_view message = error.what();
  const auto dash = message.find(" - ");
  return message.substr(dash == std::string_view::npos ? message.find("] ") + 2 : dash + 3, 200);
}

}  // namespace

Json parse_json(std::string_view text, std::string_view source, std::size_t first_line) {
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) {
    throw InputError("{} is UTF-16. Save it as UTF-8", source);
  }
  const auto limit_depth = [&](int depth, Json::parse_event_t, Json&) {
    if (depth > max_depth) throw InputError("{}, line {}: nested over {} levels deep", source, first_line, max_depth);
    return true;
  };
  try {
    return Json::parse(text, limit_depth);
  } catch (const Json::parse_error& error) {
    const std::string_view before = text.substr(0, std::max<std::size_t>(error.byte, 1) - 1);
    throw InputError("{}, line {}, column {}: not valid JSON: {}", source,
                     first_line + std::ranges::count(before, '\n'), before.size() - before.rfind('\n'),
                     reason_of(error));
  } catch (const Json::exception& error) {
    throw InputError("{}, from line {}: not valid JSON: {}", source, first_line, reason_of(error));
  }
}

Json parse_json_object(std::string_view text, std::string_view source) {
  const bool blank = text.find_first_not_of(" \t\r\n") == std::string_view::npos;
  Json value = blank ? Json() : parse_json(text, source);
  if (!value.is_object()) throw InputError("{} must hold one JSON object, in {{ }}", source);
  return value;
}

Json read_json_object(const fs::path& path) { return parse_json_object(read_file(path), path.string()); }

void refuse_repeated_keys(std::string_view text, std::string_view source) {
  std::vector<std::set<std::string>> objects;
  std::ignore = Json::parse(text, [&](int, Json::parse_event_t event, Json& parsed) {
    if (event == Json::parse_event_t::object_start) objects.emplace_back();
    if (event == Json::parse_event_t::object_end) objects.pop_back();
    if (event == Json::parse_event_t::key && !objects.back().insert(parsed.get<std::string>()).second) {
      throw InputError("{}: the key {} is there twice. Merge the two", source, to_text(parsed));
    }
    return true;
  });
}

std::string to_text(const Json& value, int indent) {
  return value.dump(indent, ' ', false, Json::error_handler_t::replace);
}

void write_json(const fs::path& path, const Json& value) { write_file(path, to_text(value, 2) + '\n'); }

}  // namespace troupe
