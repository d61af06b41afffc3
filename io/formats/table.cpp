#include <utility>

#include <troupe/io/error.hpp>
#include <troupe/io/formats/spelling.hpp>
#include <troupe/io/formats/table.hpp>

namespace troupe {
namespace {

constexpr std::string_view json_space = " \t\r\n";

/// Moves to the next byte that is no white space, and returns it.
int skip_space(TextReader& text) {
  while (text.at(0) != TextReader::end && json_space.find(static_cast<char>(text.at(0))) != std::string_view::npos) {
    text.take(text.peek(2) == "\r\n" ? 2 : 1);
  }
  return text.at(0);
}

/// Returns the length of the object ahead, by its brackets alone, or the length of the rest if the object does not end.
std::size_t object_length(TextReader& text) {
  bool quoted = false;
  for (std::size_t length = 0, depth = 0;; ++length) {
    const int byte = text.at(length);
    if (byte == TextReader::end) return length;
    if (quoted && byte == '\\' && text.at(length + 1) != TextReader::end) ++length;
    if (byte == '"') quoted = !quoted;
    if (quoted) continue;
    if (byte == '{' || byte == '[') ++depth;
    if ((byte == '}' || byte == ']') && --depth == 0) return length + 1;
  }
}

}  // namespace

std::string RowPlace::in(std::string_view file) const {
  if (row == 0) return fmt::format("{}, line {}", file, line);
  return line == 0 ? fmt::format("{}, row {}", file, row) : fmt::format("{}, row {} (line {})", file, row, line);
}

void read_json_lines(TextReader& text, const RowVisitor& visit) {
  for (RowPlace place{text.line()}; const auto line = text.take_line(); place.line = text.line()) {
    // Files that were joined bring their byte-order marks along.
    const std::string_view object = line->substr(line->starts_with(utf8_mark) ? utf8_mark.size() : 0);
    const std::size_t first = object.find_first_not_of(json_space), last = object.find_last_not_of(json_space);
    if (first == std::string_view::npos) continue;
    std::string_view fault;
    if (object[first] != '{') fault = "not a JSON object";
    if (object[first] == '/' || object[first] == '#') fault = "a comment, which JSON does not have";
    if (object[first] == '{' && first == last) fault = "the object goes on over several lines";
    if (!fault.empty()) {
      throw InputError("{}: {}. Save the file as JSON Lines: one {{...}} per line", place.in(text.name()), fault);
    }
    visit(object, place);
  }
}

void read_json_array(TextReader& text, const RowVisitor& visit) {
  const auto refuse = [&](std::string_view expected) {
    return InputError(
        "{}, line {}: expected {}, but found {}. The file must be one list of objects: [{{...}}, {{...}}]", text.name(),
        text.line(), expected, text.at(0) == TextReader::end ? "its end" : fmt::format("{:?}", text.peek(20)));
  };
  if (skip_space(text) != '[') throw refuse("[");
  text.take(1);
  for (std::size_t row = 1; skip_space(text) != ']'; ++row) {
    if (text.at(0) != '{') throw refuse("an object");
    const RowPlace place{text.line(), row};
    visit(text.take(object_length(text)), place);
    if (skip_space(text) == ']') break;
    if (text.at(0) != ',') throw refuse("a comma or ]");
    text.take(1);
  }
  text.take(1);
  if (skip_space(text) != TextReader::end) throw refuse("the end of the file");
}

void read_table(const fs::path& path, const Columns& columns, const RowVisitor& visit) {
  const std::string extension = path.extension();
  if (is_csv(path)) return read_through_arrow(path, columns, visit);
  TextReader text(path);
  if (text.peek(4) == "PAR1" || text.peek(6) == "ARROW1" || text.peek(4) == "\xFF\xFF\xFF\xFF") {
    return read_through_arrow(path, columns, visit);
  }
  const int first = skip_space(text);
  if (first == '[') return read_json_array(text, visit);
  if (first == '{' || extension.starts_with(".json") || first == TextReader::end) return read_json_lines(text, visit);
  throw InputError("{} is not Parquet, Arrow, JSON Lines or a JSON array. If it is CSV, end its name in .csv",
                   text.name());
}

}  // namespace troupe
