#pragma once

#include <troupe/io/text/jinja/syntax.hpp>

namespace troupe::jinja {

/// Runs a parsed template. Throws InputError with the line in `source`.
std::string evaluate(const Block& block, const Entries& variables, const std::tm& now, std::string_view source);

}  // namespace troupe::jinja
