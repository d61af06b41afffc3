#pragma once

#include <ctime>
#include <deque>

#include <troupe/io/text/jinja/value.hpp>

namespace troupe::jinja {

/// A filter, a test or a method: a function of a subject and further arguments.
using Builtin = Value (*)(const Value& subject, const Arguments& arguments);

// These return null for a name that is not supported.
Builtin find_filter(std::string_view name);
Builtin find_sequence_filter(std::string_view name);
Builtin find_test(std::string_view name);

/// Returns the Python method of a string, list or dict, bound to it.
std::optional<Value> find_method(const Value& owner, std::string_view name);

/// Returns the global functions, which refer to both arguments for as long as they live.
Entries make_globals(const std::tm& now, std::deque<Entries>& namespaces);

/// Returns a dict's entries as (key, value) tuples.
Items entry_tuples(const Value& dict);

/// Returns the string, or nothing for None.
std::optional<std::string_view> optional_string(const Value& value);

}  // namespace troupe::jinja
