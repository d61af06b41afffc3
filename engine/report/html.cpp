#include <troupe/engine/report/html.hpp>
#include <troupe/io/terminal.hpp>

namespace troupe {

std::string html_escaped(std::string_view text) {
  std::string escaped;
  for (const char letter : printable_lines(text)) {
    const bool is_special = std::string_view("<>&\"'").find(letter) != std::string_view::npos;
    escaped += is_special ? fmt::format("&#{};", static_cast<int>(letter)) : std::string(1, letter);
  }
  return escaped;
}

}  // namespace troupe
