#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include <troupe/io/files.hpp>

namespace troupe {

inline constexpr std::size_t max_row_bytes = std::size_t{64} << 20;
inline constexpr std::string_view utf8_mark = "\xEF\xBB\xBF";

/// The text of a file or pipe as UTF-8, a piece at a time, so that a file of the wrong kind is refused before it fills
/// the memory. A byte-order mark is dropped, and UTF-16 is known by it. A view lasts until the next call.
class TextReader {
 public:
  static constexpr int end = -1;

  /// Throws InputError, as do all methods that read.
  explicit TextReader(const fs::path& path);

  const std::string& name() const { return name_; }
  /// Returns the line on which the text ahead starts, counted from 1.
  std::size_t line() const { return line_; }

  /// Returns the byte this far ahead, or `end`. No row may look further than max_row_bytes.
  int at(std::size_t ahead) {
    return start_ + ahead < text_.size() || reach(ahead) ? static_cast<unsigned char>(text_[start_ + ahead]) : end;
  }
  /// Returns the next `bytes`, or all that are left.
  std::string_view peek(std::size_t bytes);
  /// Returns the next `bytes`, or all that are left, and moves past them.
  std::string_view take(std::size_t bytes);
  /// Returns a line without its last line feed or carriage return, or nothing at the end of the file.
  std::optional<std::string_view> take_line();

 private:
  bool reach(std::size_t ahead);
  /// Reads the next piece of the file. Returns false at its end.
  bool fill();
  /// Returns the number of bytes before the next `byte`, or npos if the file or the limit ends first.
  std::size_t find(char byte);

  File file_;
  std::string name_, text_;
  std::size_t start_ = 0, line_ = 1;
  char line_end_ = '\0';
  /// A file in UTF-16 has a converter. `undecoded_` holds the bytes that are not converted yet.
  std::unique_ptr<void, int (*)(void*)> utf16_{nullptr, nullptr};
  std::string undecoded_;
};

/// Returns a whole file, as a TextReader gives it. Throws InputError.
std::string read_text(const fs::path& path, std::size_t max_bytes);

}  // namespace troupe
