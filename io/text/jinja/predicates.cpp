#include <map>

#include <troupe/io/text/jinja/builtins.hpp>
#include <troupe/io/text/jinja/operators.hpp>
#include <troupe/io/text/jinja/printing.hpp>

namespace troupe::jinja {
namespace {

/// Runs a test without arguments.
template <auto holds>
Value plain(const Value& subject, const Arguments& arguments) {
  arguments.expect_none();
  return std::invoke(holds, subject);
}

template <char... name>
Value with_operator(const Value& subject, const Arguments& arguments) {
  return apply_operator(std::string{name...}, subject, arguments.only("other"));
}

bool is_defined(const Value& value) { return !value.is_undefined(); }
bool is_true(const Value& value) { return value.is_bool() && value.truthy(); }
bool is_false(const Value& value) { return value.is_bool() && !value.truthy(); }
bool is_integer(const Value& value) { return value.is_integer() && !value.is_bool(); }
bool is_sequence(const Value& value) { return value.is_iterable() && !value.is(ListKind::generator); }
bool is_callable(const Value& value) { return value.as_object() != nullptr || value.is_undefined(); }
bool is_even(const Value& value) { return apply_operator("%", value, 2) == 0; }
bool is_odd(const Value& value) { return apply_operator("%", value, 2) == 1; }
bool is_filter(const Value& value) { return find_filter(value.string()) != nullptr; }
bool is_test(const Value& value) { return find_test(value.string()) != nullptr; }

Value call_on_text(const Value& value, std::string_view method) {
  return get_attribute(to_string(value), method).as_object()->call({});
}

Value is_lower(const Value& value) { return call_on_text(value, "islower"); }
Value is_upper(const Value& value) { return call_on_text(value, "isupper"); }

Value divisible_by(const Value& subject, const Arguments& arguments) {
  return apply_operator("%", subject, arguments.only("num")) == 0;
}

Value same_as(const Value& subject, const Arguments& arguments) {
  const Value other = arguments.only("other");
  return subject.type_name() == other.type_name() && subject == other;
}

}  // namespace

Builtin find_test(std::string_view name) {
  static const std::map<std::string_view, Builtin> table = {{"!=", with_operator<'!', '='>},
                                                            {"<", with_operator<'<'>},
                                                            {"<=", with_operator<'<', '='>},
                                                            {"==", with_operator<'=', '='>},
                                                            {">", with_operator<'>'>},
                                                            {">=", with_operator<'>', '='>},
                                                            {"boolean", plain<&Value::is_bool>},
                                                            {"callable", plain<is_callable>},
                                                            {"defined", plain<is_defined>},
                                                            {"divisibleby", divisible_by},
                                                            {"eq", with_operator<'=', '='>},
                                                            {"equalto", with_operator<'=', '='>},
                                                            {"escaped", plain<&Value::is_markup>},
                                                            {"even", plain<is_even>},
                                                            {"false", plain<is_false>},
                                                            {"filter", plain<is_filter>},
                                                            {"float", plain<&Value::is_float>},
                                                            {"ge", with_operator<'>', '='>},
                                                            {"greaterthan", with_operator<'>'>},
                                                            {"gt", with_operator<'>'>},
                                                            {"in", with_operator<'i', 'n'>},
                                                            {"integer", plain<is_integer>},
                                                            {"iterable", plain<&Value::is_iterable>},
                                                            {"le", with_operator<'<', '='>},
                                                            {"lessthan", with_operator<'<'>},
                                                            {"lower", plain<is_lower>},
                                                            {"lt", with_operator<'<'>},
                                                            {"mapping", plain<&Value::is_dict>},
                                                            {"ne", with_operator<'!', '='>},
                                                            {"none", plain<&Value::is_none>},
                                                            {"number", plain<&Value::is_number>},
                                                            {"odd", plain<is_odd>},
                                                            {"sameas", same_as},
                                                            {"sequence", plain<is_sequence>},
                                                            {"string", plain<&Value::is_string>},
                                                            {"test", plain<is_test>},
                                                            {"true", plain<is_true>},
                                                            {"undefined", plain<&Value::is_undefined>},
                                                            {"upper", plain<is_upper>}};
  const auto found = table.find(name);
  return found == table.end() ? nullptr : found->second;
}

}  // namespace troupe::jinja
