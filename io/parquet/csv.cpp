// Arrow parses the records. This file finds the header and the separator, as spreadsheets save them, and makes rows.

#include "csv.hpp"

#include <ranges>
#include <set>

#include <arrow/csv/parser.h>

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
  /// Whether each separator is followed by a space that belongs to no cell.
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

/// Returns the first of the lines that name the most columns. If none names any, returns the first line that has text.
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

struct Cell {
  std::string text;
  bool quoted;
};

/// Returns the cells of the first record of `text`, and its length, which is 0 if the record does not end there.
std::pair<std::vector<Cell>, std::size_t> first_record(std::string_view text, char separator) {
  auto options = arrow::csv::ParseOptions::Defaults();
  options.delimiter = separator;
  options.ignore_empty_lines = false;
  // The parser takes one record at a time, since each may have its own number of cells.
  arrow::csv::BlockParser parser(options, /*num_cols=*/-1, /*first_row=*/-1, /*max_num_rows=*/1);
  std::uint32_t length = 0;
  std::vector<Cell> cells;
  const auto add = [&](const std::uint8_t* data, std::uint32_t size, bool quoted) {
    cells.push_back({{data, data + size}, quoted});
    return arrow::Status::OK();
  };
  const arrow::Status status = parser.Parse(text, &length);
  // Arrow gives this status when the text holds no whole record.
  if (status.IsInvalid()) return {};
  if (!status.ok() || !parser.VisitLastRow(add).ok()) throw Error("{}", status.message());
  return {std::move(cells), length};
}

std::string replaced(std::string_view text, std::string_view from, std::string_view to) {
  std::string result;
  for (const auto part : std::views::split(text, from)) result.append(part.begin(), part.end()).append(to);
  return text.empty() ? "" : result.erase(result.size() - to.size());
}

class Records {
 public:
  Records(TextReader& text, const Header& header) : text_(text), header_(header) { text.take(header.offset); }

  /// Reads the next record that has any text. Returns false at the end of the file.
  bool next(std::vector<std::string>& cells) {
    while (text_.at(0) != TextReader::end) {
      line_ = text_.line();
      for (std::size_t ahead = 1024; !take_record(ahead, cells);) ahead *= 2;
      if (std::ranges::any_of(cells, [](const std::string& text) { return !trim(text).empty(); })) return true;
    }
    return false;
  }

  std::size_t line() const { return line_; }
  InputError refusal(std::string_view reason) const {
    // NOLINTNEXTLINE(modernize-return-braced-init-list): the constructor is explicit.
    return InputError("{}, line {}: {}", text_.name(), line_, reason);
  }

 private:
  /// Takes one record. Returns false if it is longer than `ahead`.
  bool take_record(std::size_t ahead, std::vector<std::string>& texts) {
    texts.clear();
    const bool is_all = text_.at(ahead) == TextReader::end;
    std::string raw = std::string(text_.peek(ahead)) + (is_all ? "\n" : "");
    std::size_t dropped = 0;
    auto [cells, length] = first_record(raw, header_.separator);
    for (std::size_t at = 0; length > 0 && texts.size() < cells.size();) {
      auto [text, quoted] = cells[texts.size()];
      const bool has_space = header_.spaced && at > 0 && raw[at] == ' ';
      if (has_space && raw[at + 1] == '"') {
        // Arrow has taken that quote for text.
        raw.erase(at, 1);
        ++dropped;
        std::tie(cells, length) = first_record(raw, header_.separator);
        continue;
      }
      const std::size_t size = text.size() + (quoted ? 2 + std::ranges::count(text, '"') : 0);
      if (quoted) text = within_quotes(text, trim_end(std::string_view(raw).substr(at, size)));
      texts.push_back(text.substr(has_space ? 1 : 0));
      at += size + 1;
    }
    if (length == 0 && is_all) throw refusal("a quote is never closed. Close it, or write it twice");
    if (length == 0 || (length == raw.size() && !is_all)) return false;
    if (!is_valid_utf8(text_.take(length + dropped))) throw refusal("not UTF-8. Save the file as \"CSV UTF-8\"");
    return true;
  }

  /// Arrow adds what follows a closing quote to the cell, so two stray quotes would make one cell of all rows between.
  std::string within_quotes(std::string_view cell, std::string_view written) const {
    const std::string doubled = '"' + replaced(cell, "\"", "\"\"");
    const std::size_t closing = written.size() - 1;
    if (!written.ends_with('"') || !doubled.starts_with(written.substr(0, closing)) ||
        !trim(doubled.substr(closing)).empty()) {
      throw refusal("text follows a closing quote. Within quotes, write each quote twice");
    }
    // Line ends become line feeds, so that a prompt does not depend on the system that saved it.
    return replaced(replaced(cell.substr(0, cell.size() - (doubled.size() - closing)), "\r\n", "\n"), "\r", "\n");
  }

  TextReader& text_;
  Header header_;
  std::size_t line_ = 0;
};

/// Files that were joined bring their headers along, and their byte-order marks.
bool repeats(const std::vector<std::string>& cells, const std::vector<std::string>& names) {
  for (std::size_t i = 0; i < std::max(cells.size(), names.size()); ++i) {
    std::string_view cell = i < cells.size() ? cells[i] : std::string_view();
    if (cell.starts_with(utf8_mark)) {
      cell.remove_prefix(utf8_mark.size());
      // The mark has hidden the quotes from the reader.
      if (cell.size() >= 2 && cell.starts_with('"') && cell.ends_with('"')) cell = cell.substr(1, cell.size() - 2);
    }
    if (trim(cell) != (i < names.size() ? names[i] : std::string_view())) return false;
  }
  return true;
}

}  // namespace

void read_csv(const fs::path& path, const Columns& columns, const RowVisitor& visit) {
  TextReader text(path);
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
      // pandas writes its index as a column without a name.
      if (names[i].empty()) continue;
      object += object.empty() ? '{' : ',';
      append_quoted(object, names[i]);
      object += cells[i].empty() ? ":null" : ":";
      if (!cells[i].empty()) append_quoted(object, cells[i]);
    }
    visit(object += '}', {records.line()});
  }
}

}  // namespace troupe
