#pragma once

#include <troupe/io/text/jinja/syntax.hpp>

namespace troupe::jinja {

/// Parses a template. Throws InputError with the line in `source` for syntax that is wrong or not supported.
Block parse(std::string_view text, std::string_view source);

}  // namespace troupe::jinja
