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

/// `owner.name`: a method if there is one, else the entry.
Value get_attribute(const Value& owner, const Value& name);

/// `owner[key]`: the entry if there is one, else a method.
Value get_item(const Value& owner, const Value& key);

/// `owner[start:stop:step]`, with None for a part that is left out.
Value get_slice(const Value& owner, const Value& start, const Value& stop, const Value& step);

}  // namespace troupe::jinja
