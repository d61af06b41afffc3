#pragma once

#include <memory>
#include <optional>
#include <string_view>
#include <vector>

namespace troupe {

/// A Perl-style pattern over Unicode text, which threads may share.
///
/// A call that backtracks without end throws Error. The bound counts steps, so it is the same on every machine.
class Regex {
 public:
  /// The steps that are left for one text, however many patterns and calls it takes.
  struct Budget {
    explicit Budget(std::string_view text);

    std::size_t steps;
  };

  /// Throws InputError with the position of the fault.
  explicit Regex(std::string_view pattern);

  /// Whether the pattern matches anywhere. Broken UTF-8 reads as U+FFFD.
  bool search(std::string_view text) const;

  /// Returns the first group of the first match if that took part, or else the whole match. `text` must be valid UTF-8.
  std::optional<std::string_view> extract(std::string_view text) const;

  /// Works as extract() does, with the last match that is not empty.
  std::optional<std::string_view> extract_last(std::string_view text) const;

  /// Appends the matches that do not overlap, from the left, as views of `text`, which must be valid UTF-8.
  void find_all(std::string_view text, std::vector<std::string_view>& matches, Budget& budget) const;

 private:
  class Program;
  std::shared_ptr<const Program> program_;
};

}  // namespace troupe
