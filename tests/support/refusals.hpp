#pragma once

#include <string>
#include <string_view>

#include <troupe/io/error.hpp>

namespace troupe::test {

/// Returns the message of the InputError that `work` throws. Another exception passes through, and fails the test.
template <class Work>
std::string refusal(const Work& work) {
  try {
    work();
  } catch (const InputError& error) {
    return error.what();
  }
  return "it was accepted";
}

/// Returns `item` that many times, with commas between them, and each one's index in place of a `#`.
inline std::string listed(std::string_view item, std::size_t count) {
  const std::size_t mark = item.find('#');
  std::string text;
  for (std::size_t i = 0; i < count; ++i) {
    if (i > 0) text += ',';
    text += item.substr(0, mark);
    if (mark != std::string_view::npos) text.append(std::to_string(i)).append(item.substr(mark + 1));
  }
  return text;
}

}  // namespace troupe::test
