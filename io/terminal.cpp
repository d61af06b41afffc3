#include <algorithm>
#include <array>
#include <cstdio>

#include <fmt/format.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <troupe/io/clock.hpp>
#include <troupe/io/host.hpp>
#include <troupe/io/stderr.hpp>
#include <troupe/io/terminal.hpp>
#include <troupe/io/text/utf8.hpp>

namespace troupe {
namespace {

bool locale_is_utf8() {
  for (const char* name : {"LC_ALL", "LC_CTYPE", "LANG"}) {
    const std::string locale = environment(name);
    if (!locale.empty()) return locale.ends_with("UTF-8") || locale.ends_with("utf8");
  }
  return false;
}

std::string drawn(const Terminal::Row& row, std::size_t columns, bool styled) {
  constexpr std::array codes{0, 2, 1, 36};
  std::string out;
  for (const Terminal::Piece& piece : row) {
    std::string text = printable(piece.text);
    std::size_t end = 0;
    for (; end < text.size() && columns > 0; --columns) end += first_char(std::string_view(text).substr(end)).size;
    text.resize(end);
    const int code = styled ? codes.at(static_cast<std::size_t>(piece.style)) : 0;
    out += code == 0 ? text : fmt::format("\x1b[{}m{}\x1b[0m", code, text);
  }
  return out;
}

}  // namespace

std::string printable_lines(std::string_view text) {
  std::string result;
  for (std::size_t end = 0; (end = text.find('\n')) != std::string_view::npos; text.remove_prefix(end + 1)) {
    result += printable(text.substr(0, end)) + '\n';
  }
  return result + printable(text);
}

Terminal::Terminal()
    : live_(::isatty(STDERR_FILENO) != 0 && environment("TERM") != "dumb"),
      unicode_(locale_is_utf8()),
      styled_(environment("NO_COLOR").empty()) {}

Terminal::~Terminal() {
  if (has_status_) replace_status("");
}

void Terminal::replace_status(std::string_view with) {
  // This erases the status whoever drew it, since the launcher writes between the monitor's lines.
  write_stderr(fmt::format("{}{}", live_ ? "\r\x1b[J" : "", with));
  has_status_ = false;
}

void Terminal::line(std::string_view text) { replace_status(printable_lines(text) + '\n'); }

void Terminal::status(std::span<const Row> rows) {
  if (!live_ || (has_status_ && steady_seconds() - drawn_at_ < 0.1)) return;
  drawn_at_ = steady_seconds();
  // What wraps or scrolls away could not be erased.
  winsize size{};
  if (::ioctl(STDERR_FILENO, TIOCGWINSZ, &size) != 0 || size.ws_col < 2 || size.ws_row < 1) size = {24, 80, 0, 0};
  rows = rows.first(std::min<std::size_t>(rows.size(), size.ws_row));
  std::string text;
  for (const Row& row : rows) text += (&row == rows.data() ? "" : "\n") + drawn(row, size.ws_col - 1U, styled_);
  // The cursor goes back to the top, so that nobody needs to know the height to erase it.
  if (rows.size() > 1) text += fmt::format("\x1b[{}A", rows.size() - 1);
  replace_status(text + '\r');
  has_status_ = true;
}

}  // namespace troupe
