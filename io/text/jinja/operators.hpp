#pragma once

#include <troupe/io/text/jinja/value.hpp>

namespace troupe::jinja {

/// Applies one of `+ - * / // % ** ~ == != < <= > >= in` and `not in`.
Value apply_operator(std::string_view name, const Value& left, const Value& right);

bool less(const Value& left, const Value& right);
bool contains(const Value& container, const Value& item);
std::size_t length(const Value& value);

/// Drops the fraction. Throws Fault outside 64 bits.
std::int64_t to_integer(double number);

/// Returns `owner.name`, which is a method if there is one, and otherwise the entry.
Value get_attribute(const Value& owner, const Value& name);

/// Returns `owner[key]`, which is the entry if there is one, and otherwise a method.
Value get_item(const Value& owner, const Value& key);

/// Returns `owner[start:stop:step]`. None stands for an operand that is left out.
Value get_slice(const Value& owner, const Value& start, const Value& stop, const Value& step);

}  // namespace troupe::jinja
