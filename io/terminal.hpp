#pragma once

#include <string>
#include <string_view>

namespace troupe {

/// `text` with its line breaks, and with every other control character made visible.
std::string printable_lines(std::string_view text);

/// Progress on stderr: lasting lines, and below them one line that changes. Text never acts as an escape sequence.
class Terminal {
 public:
  Terminal();
  Terminal(const Terminal&) = delete;
  Terminal& operator=(const Terminal&) = delete;
  ~Terminal();

  /// Whether stderr is a terminal. If not, status() shows nothing.
  bool live() const { return live_; }
  void line(std::string_view text);
  /// Redraws ten times a second at most.
  void status(std::string_view text);

 private:
  void replace_status(std::string_view with);

  bool live_;
  bool has_status_ = false;
  double drawn_at_ = 0;
};

}  // namespace troupe
