// CSV as RFC 4180 has it, and as spreadsheets save it: with another separator, and with rows above the header.

#include <set>

#include <troupe/io/error.hpp>
#include <troupe/io/formats/spelling.hpp>
#include <troupe/io/formats/table.hpp>
#include <troupe/io/text/utf8.hpp>

namespace troupe {
namespace {

constexpr std::string_view separators = ",;\t|";
constexpr std::size_t max_title_lines = 20, max_title_bytes = 65536;

struct Header {
  std::size_t offset = 0;
  char separator = ',';
  /// A space follows each separator, and belongs to no cell.
  bool spaced = false;
  std::size_t known_names = 0, cells = 0;
};

Header as_header(std::string_view line, std::size_t offset, char separator, const Columns& columns) {
  Header header{offset, separator, line.find(std::string{separator, ' '}) != std::string_view::npos};
  for (std::size_t start = 0; start <= line.size(); ++header.cells) {
    const std::size_t end = std::min(line.size(), line.find(separator, start));
    std::string_view name = trim(line.substr(start, end - start));
    if (start > 0 && !name.empty() && line[start] != ' ') header.spaced = false;
    if (name.size() >= 2 && name.starts_with('"') && name.ends_with('"')) name = trim(name.substr(1, name.size() - 2));
    if (std::ranges::any_of(columns.names, [&](const auto& known) { return same_name(name, known); })) {
      ++header.known_names;
    }
    start = end + 1;
  }
  return header;
}

/// The first of the lines that name the most columns; if none names any, the first that has text.
Header find_header(std::string_view top, const Columns& columns) {
  Header best;
  for (std::size_t start = 0, lines = 0; start < top.size() && lines < max_title_lines;) {
    const std::string_view line = top.substr(start, top.find_first_of("\r\n", start) - start);
    if (!trim(line).empty()) {
      ++lines;
      for (const char separator : separators) {
        const Header header = as_header(line, start, separator, columns);
        const bool splits_better = header.known_names == best.known_names && header.cells > best.cells &&
                                   (start == best.offset || best.cells == 0);
        if (header.known_names > best.known_names || splits_better) best = header;
      }
    }
    start += line.size() + 1;
  }
  return best;
}

class Records {
 public:
  Records(TextReader& text, const Header& header) : text_(text), header_(header) { text.take(header.offset); }

  /// The next record that has any text. False at the end of the file.
  bool next(std::vector<std::string>& cells) {
    while (text_.at(0) != TextReader::end) {
      line_ = text_.line();
      at_ = 0;
      cells.clear();
      do {
        cells.push_back(cell());
      } while (accept(header_.separator));
      accept_line_end();
      if (!is_valid_utf8(text_.take(at_))) throw refusal("not UTF-8. Save the file as \"CSV UTF-8\"");
      if (std::ranges::any_of(cells, [](const std::string& text) { return !trim(text).empty(); })) return true;
    }
    return false;
  }

  RowPlace place() const { return {line_}; }
  // NOLINTNEXTLINE(modernize-return-braced-init-list): the constructor is explicit.
  InputError refusal(std::string_view reason) const { return InputError("{}: {}", place().in(text_.name()), reason); }

 private:
  bool accept(char byte) {
    const bool found = text_.at(at_) == byte;
    at_ += found ? 1 : 0;
    return found;
  }

  bool accept_line_end() {
    const bool returned = accept('\r');
    return accept('\n') || returned;
  }

  bool at_end_of_cell() {
    const int byte = text_.at(at_);
    return byte == header_.separator || byte == '\r' || byte == '\n' || byte == TextReader::end;
  }

  std::string cell() {
    if (header_.spaced && at_ > 0) accept(' ');
    if (accept('"')) return quoted_cell();
    const std::size_t start = at_;
    while (!at_end_of_cell()) ++at_;
    return std::string(text_.peek(at_).substr(start));
  }

  std::string quoted_cell() {
    std::string content;
    while (!accept('"') || text_.at(at_) == '"') {
      if (text_.at(at_) == TextReader::end) throw refusal("a quote is never closed. Close it, or write it twice");
      // So that a prompt does not depend on the system that saved it.
      content += accept_line_end() ? '\n' : static_cast<char>(text_.at(at_++));
    }
    while (accept(' ')) continue;
    if (!at_end_of_cell()) throw refusal("text follows a closing quote. Within quotes, write each quote twice");
    return content;
  }

  TextReader& text_;
  Header header_;
  std::size_t line_ = 0, at_ = 0;
};

/// Files that were joined bring their headers along, and their byte-order marks.
bool repeats(const std::vector<std::string>& cells, const std::vector<std::string>& names) {
  for (std::size_t i = 0; i < std::max(cells.size(), names.size()); ++i) {
    std::string_view cell = i < cells.size() ? cells[i] : std::string_view();
    if (cell.starts_with("\xEF\xBB\xBF")) {
      cell.remove_prefix(3);
      // The mark has hidden the quotes from the reader.
      if (cell.size() >= 2 && cell.starts_with('"') && cell.ends_with('"')) cell = cell.substr(1, cell.size() - 2);
    }
    if (trim(cell) != (i < names.size() ? names[i] : std::string_view())) return false;
  }
  return true;
}

}  // namespace

void read_csv(TextReader& text, const Columns& columns, const RowVisitor& visit) {
  const Header header = find_header(text.peek(max_title_bytes), columns);
  Records records(text, header);
  std::vector<std::string> names, cells;
  if (!records.next(names)) return;
  std::set<std::string> seen;
  for (std::string& name : names) {
    name = std::string(trim(name));
    if (name.empty() || seen.insert(name).second) continue;
    throw records.refusal(fmt::format("two columns are named {:?}. Rename one", name));
  }
  while (names.back().empty()) names.pop_back();

  for (std::string object; records.next(cells); object.clear()) {
    if (repeats(cells, names)) continue;
    while (cells.size() > names.size() && trim(cells.back()).empty()) cells.pop_back();
    if (cells.size() != names.size()) {
      throw records.refusal(
          fmt::format("the header has {} cells and this row has {}. Give it one for each column, and "
                      "put quotes around text that holds {:?} or a line break",
                      names.size(), cells.size(), header.separator));
    }
    for (std::size_t i = 0; i < names.size(); ++i) {
      // As the index that pandas writes.
      if (names[i].empty()) continue;
      object += object.empty() ? '{' : ',';
      append_quoted(object, names[i]);
      object += cells[i].empty() ? ":null" : ":";
      if (!cells[i].empty()) append_quoted(object, cells[i]);
    }
    visit(object += '}', records.place());
  }
}

}  // namespace troupe
