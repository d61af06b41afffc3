#include <algorithm>
#include <charconv>
#include <cmath>
#include <map>

#include <troupe/io/text/jinja/builtins.hpp>
#include <troupe/io/text/jinja/formatting.hpp>
#include <troupe/io/text/jinja/operators.hpp>
#include <troupe/io/text/jinja/printing.hpp>
#include <troupe/io/text/jinja/strings.hpp>

namespace troupe::jinja {
namespace {

/// A filter of text keeps its subject's mark of safe HTML.
Value like(const Value& subject, std::string text) {
  return subject.is_markup() ? Value::markup(std::move(text)) : Value(std::move(text));
}

template <auto change>
Value text_filter(const Value& subject, const Arguments& arguments) {
  arguments.expect_none();
  return like(subject, change(to_string(subject)));
}

std::string unchanged(std::string text) { return text; }

std::string title(std::string_view text) {
  return to_title(text, [](char32_t code) {
    return is_space(code) || std::u32string_view(U"-({[<").find(code) != std::u32string_view::npos;
  });
}

Value safe(const Value& subject, const Arguments& arguments) {
  arguments.expect_none();
  return Value::markup(to_string(subject));
}

Value escape(const Value& subject, const Arguments& arguments) {
  arguments.expect_none();
  return subject.is_markup() ? subject : Value::markup(escape_html(to_string(subject)));
}

Value trim(const Value& subject, const Arguments& arguments) {
  const Items given = arguments.bind({"chars"});
  return like(subject, std::string(strip(to_string(subject), Side::both, optional_string(given[0]))));
}

Value replace_filter(const Value& subject, const Arguments& arguments) {
  const Items given = arguments.bind({"old", "new", "count"}, 2);
  const std::int64_t limit = given[2].is_none() ? -1 : given[2].integer();
  return replace(to_string(subject), to_string(given[0]), to_string(given[1]), limit);
}

/// Returns an indentation, which `width` gives as a string or as a number of spaces.
std::string indentation(const Value& width) {
  return width.is_string() ? width.string() : apply_operator("*", " ", width).string();
}

Value indent(const Value& subject, const Arguments& arguments) {
  const Items given = arguments.bind({"width", "first", "blank"});
  const std::string prefix = indentation(given[0].is_none() ? Value(4) : given[0]);
  const auto lines = split_lines(subject.string() + '\n', false);
  std::string out;
  for (const std::string& line : lines) {
    const bool first = &line == &lines.front();
    if (!first) out += '\n';
    if (first ? given[1].truthy() : !line.empty() || given[2].truthy()) append(out, prefix);
    append(out, line);
  }
  return like(subject, std::move(out));
}

Value format(const Value& subject, const Arguments& arguments) {
  if (!arguments.named.empty()) throw Fault("named values for 'format' are not supported");
  return format_percent(to_string(subject), arguments.positional);
}

Value to_json(const Value& subject, const Arguments& arguments) {
  const Items given = arguments.bind({"ensure_ascii", "indent", "separators", "sort_keys"});
  JsonStyle style{.ensure_ascii = given[0].truthy(), .sort_keys = given[3].truthy()};
  if (!given[1].is_none()) {
    style.indent = indentation(given[1]);
    style.item_separator = ",";
  }
  if (!given[2].is_none()) {
    if (given[2].items().size() != 2) throw Fault("'separators' must be a pair");
    style.item_separator = given[2].items()[0].string();
    style.key_separator = given[2].items()[1].string();
  }
  return to_json_text(subject, style);
}

Value default_filter(const Value& subject, const Arguments& arguments) {
  const auto given = arguments.match({"default_value", "boolean"});
  const bool missing = subject.is_undefined() || (given[1].value_or(false).truthy() && !subject.truthy());
  return missing ? given[0].value_or("") : subject;
}

template <class Number>
std::optional<Number> parse_number(std::string_view text) {
  spend_on_bytes(text.size());
  text = strip(text, Side::both);
  if (text.starts_with('+')) text.remove_prefix(1);
  Number number{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  return error == std::errc() && end == text.data() + text.size() ? std::optional(number) : std::nullopt;
}

std::optional<double> as_float(const Value& value) {
  value.require_defined();
  if (value.is_number()) return value.number();
  return value.is_string() ? parse_number<double>(value.string()) : std::nullopt;
}

Value float_filter(const Value& subject, const Arguments& arguments) {
  const auto number = as_float(subject);
  return number ? Value(*number) : arguments.match({"default"})[0].value_or(0.0);
}

Value int_filter(const Value& subject, const Arguments& arguments) {
  Value fallback = arguments.match({"default"})[0].value_or(0);
  if (subject.is_integer()) return subject.integer();
  if (subject.is_string()) {
    if (const auto whole = parse_number<std::int64_t>(subject.string())) return *whole;
  }
  const auto number = as_float(subject);
  if (!number || !std::isfinite(*number)) return fallback;
  return to_integer(*number);
}

Value absolute(const Value& subject, const Arguments& arguments) {
  arguments.expect_none();
  if (subject.is_float()) return std::abs(subject.number());
  return apply_operator(subject.integer() < 0 ? "-" : "+", 0, subject);
}

Value round_filter(const Value& subject, const Arguments& arguments) {
  const Items given = arguments.bind({"precision", "method"});
  const std::int64_t digits = given[0].is_none() ? 0 : given[0].integer();
  if (digits < 0 || digits > 100) throw Fault("rounding to {} digits is not supported", digits);
  const std::string_view method = optional_string(given[1]).value_or("common");
  if (method == "common") {
    if (subject.is_integer()) return subject.integer();
    // Printing rounds the exact binary value, as Python does; scaling first would round twice.
    return parse_number<double>(fmt::format("{:.{}f}", subject.number(), digits)).value_or(subject.number());
  }
  if (method != "ceil" && method != "floor") throw Fault("the method of 'round' must be common, ceil or floor");
  const double scale = std::pow(10.0, static_cast<double>(digits));
  return (method == "ceil" ? std::ceil(subject.number() * scale) : std::floor(subject.number() * scale)) / scale;
}

}  // namespace

Builtin find_filter(std::string_view name) {
  static const std::map<std::string_view, Builtin> table = {{"abs", absolute},
                                                            {"capitalize", text_filter<capitalize>},
                                                            {"d", default_filter},
                                                            {"default", default_filter},
                                                            {"e", escape},
                                                            {"escape", escape},
                                                            {"float", float_filter},
                                                            {"format", format},
                                                            {"indent", indent},
                                                            {"int", int_filter},
                                                            {"lower", text_filter<to_lower>},
                                                            {"replace", replace_filter},
                                                            {"round", round_filter},
                                                            {"safe", safe},
                                                            {"string", text_filter<unchanged>},
                                                            {"title", text_filter<title>},
                                                            {"tojson", to_json},
                                                            {"trim", trim},
                                                            {"upper", text_filter<to_upper>}};
  const auto found = table.find(name);
  return found == table.end() ? find_sequence_filter(name) : found->second;
}

}  // namespace troupe::jinja
