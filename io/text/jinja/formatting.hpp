#pragma once

#include <troupe/io/text/jinja/value.hpp>

namespace troupe::jinja {

/// Implements Python's `format % values`, for `%s`, `%r`, `%d` and `%f` with a width and a precision.
std::string format_percent(std::string_view format, const Items& values);

/// Implements Python's `str.format`, for `{}`, `{0}` and `{name}`.
std::string format_braces(std::string_view format, const Arguments& arguments);

}  // namespace troupe::jinja
