#include <cstdio>
#include <cstdlib>

#include <sys/ioctl.h>
#include <unistd.h>

#include <troupe/io/clock.hpp>
#include <troupe/io/terminal.hpp>
#include <troupe/io/text/utf8.hpp>

namespace troupe {
namespace {

bool can_redraw() {
  const char* kind = std::getenv("TERM");
  return ::isatty(STDERR_FILENO) != 0 && (kind == nullptr || std::string_view(kind) != "dumb");
}

}  // namespace

std::string printable_lines(std::string_view text) {
  std::string result;
  for (std::size_t end = 0; (end = text.find('\n')) != std::string_view::npos; text.remove_prefix(end + 1)) {
    result += printable(text.substr(0, end)) + '\n';
  }
  return result + printable(text);
}

Terminal::Terminal() : live_(can_redraw()) {}

Terminal::~Terminal() {
  if (has_status_) replace_status("");
}

void Terminal::replace_status(std::string_view with) {
  // Whoever drew it: the launcher writes between the monitor's lines.
  if (live_) std::fputs("\r\x1b[K", stderr);
  std::fwrite(with.data(), 1, with.size(), stderr);
  has_status_ = false;
}

void Terminal::line(std::string_view text) { replace_status(printable_lines(text) + '\n'); }

void Terminal::status(std::string_view text) {
  if (!live_ || (has_status_ && steady_seconds() - drawn_at_ < 0.1)) return;
  drawn_at_ = steady_seconds();
  // A line that wraps could not be erased.
  winsize size{};
  const bool known = ::ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 1;
  replace_status(to_valid_utf8(printable(text).substr(0, known ? size.ws_col - 1 : 79)));
  has_status_ = true;
}

}  // namespace troupe
