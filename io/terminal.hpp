#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace troupe {

/// Returns `text` with its line breaks, and with every other control character made visible.
std::string printable_lines(std::string_view text);

/// Progress on stderr: lasting lines, and below them a few that change. Text never acts as an escape sequence.
class Terminal {
 public:
  enum class Style : std::uint8_t { plain, faint, bold, accent };

  /// A piece of a row. Each of its characters must take one column.
  struct Piece {
    std::string text;
    Style style = Style::plain;
  };

  using Row = std::vector<Piece>;

  Terminal();
  Terminal(const Terminal&) = delete;
  Terminal& operator=(const Terminal&) = delete;
  ~Terminal();

  /// Whether stderr is a terminal. If not, status() shows nothing.
  bool live() const { return live_; }
  /// Whether the locale has more than ASCII.
  bool unicode() const { return unicode_; }
  void line(std::string_view text);
  /// Redraws the changing lines, ten times a second at most. Under NO_COLOR they have no colors.
  void status(std::span<const Row> rows);

 private:
  void replace_status(std::string_view with);

  bool live_, unicode_, styled_;
  bool has_status_ = false;
  double drawn_at_ = 0;
};

}  // namespace troupe
