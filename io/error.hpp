#pragma once

#include <source_location>
#include <stdexcept>
#include <string_view>
#include <utility>

#include <fmt/format.h>

namespace troupe {

/// A failure that the user's input has not caused. It gives exit status 1.
class Error : public std::runtime_error {
 public:
  template <class... Args>
  explicit Error(fmt::format_string<Args...> format, Args&&... args)
      : std::runtime_error(fmt::format(format, std::forward<Args>(args)...)) {}
};

/// A failure from bad input, which gives exit status 2. The message names the file, the row or key, and the fix.
class InputError : public Error {
 public:
  using Error::Error;
};

/// A failure of another process, as seen from this one. That process's own end is the better cause to report.
class PeerError : public Error {
 public:
  using Error::Error;
};

/// This exception is thrown to leave a pass or a wait whose result nobody wants any more.
struct Halted : std::exception {};

/// Checks an invariant, in release builds too.
inline void ensure(bool holds, std::string_view invariant,
                   std::source_location where = std::source_location::current()) {
  if (!holds) throw Error("internal error: expected that {} ({}:{})", invariant, where.file_name(), where.line());
}

}  // namespace troupe
