#pragma once

#include <string>
#include <string_view>
#include <type_traits>

#include <fmt/format.h>

namespace troupe {

/// Markup. Text gets into it only through html().
struct Html {
  std::string markup;

  Html& operator+=(const Html& more) {
    markup += more.markup;
    return *this;
  }
};

/// Returns the text in a form that is safe in an element and in a quoted attribute. Control characters but the line
/// break show as escapes.
std::string html_escaped(std::string_view text);

/// Works as fmt::format does, but every string among the arguments stays text.
template <std::size_t size, class... Args>
Html html(const char (&pattern)[size], const Args&... args) {  // NOLINT(*-avoid-c-arrays): takes only a literal
  [[maybe_unused]] const auto safe = []<class T>(const T& value) {
    if constexpr (std::is_same_v<T, Html>) {
      return value.markup;
    } else if constexpr (std::is_arithmetic_v<T>) {
      return value;
    } else {
      return html_escaped(value);
    }
  };
  return {fmt::format(fmt::runtime(pattern), safe(args)...)};
}

}  // namespace troupe
