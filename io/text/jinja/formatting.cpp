#include <algorithm>
#include <charconv>

#include <troupe/io/text/jinja/formatting.hpp>
#include <troupe/io/text/jinja/operators.hpp>
#include <troupe/io/text/jinja/printing.hpp>
#include <troupe/io/text/jinja/strings.hpp>
#include <troupe/io/text/utf8.hpp>

namespace troupe::jinja {
namespace {

/// Takes the digits at the start of `text`, if any.
std::size_t take_count(std::string_view& text) {
  std::size_t count = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), count);
  check_size(error == std::errc::result_out_of_range ? max_size + 1 : count);
  text.remove_prefix(end - text.data());
  return count;
}

bool take(std::string_view& text, char expected) {
  const bool found = text.starts_with(expected);
  if (found) text.remove_prefix(1);
  return found;
}

/// Formats one value by the conversion at the start of `format`, which it consumes.
std::string convert(std::string_view& format, const Value& value) {
  const bool left = take(format, '-');
  const bool zeros = take(format, '0') && !left;
  const std::size_t width = take_count(format);
  const bool has_precision = take(format, '.');
  const std::size_t precision = has_precision ? take_count(format) : 6;
  std::string text;
  if (take(format, 'f')) {
    text = fmt::format("{:0{}.{}f}", value.number(), zeros ? width : 0, precision);
  } else if (!has_precision && take(format, 'd')) {
    text = fmt::format("{:0{}}", value.is_float() ? to_integer(value.number()) : value.integer(), zeros ? width : 0);
  } else if (!has_precision && take(format, 's')) {
    text = to_string(value);
  } else if (!has_precision && take(format, 'r')) {
    text = to_repr(value);
  } else {
    throw Fault("a % format other than %s, %r, %d and %f is not supported");
  }
  const std::string padding(width - std::min(width, count_characters(text)), ' ');
  return left ? text + padding : padding + text;
}

}  // namespace

std::string format_percent(std::string_view format, const Items& values) {
  spend_on_bytes(format.size());
  std::string out;
  std::size_t used = 0;
  for (auto at = format.find('%'); at != std::string_view::npos; at = format.find('%')) {
    append(out, format.substr(0, at));
    format.remove_prefix(at + 1);
    if (take(format, '%')) {
      out += '%';
    } else {
      if (used == values.size()) throw Fault("the % format has too few values");
      append(out, convert(format, values[used++]));
    }
  }
  if (used < values.size()) throw Fault("the % format has too many values");
  append(out, format);
  return out;
}

std::string format_braces(std::string_view format, const Arguments& arguments) {
  spend_on_bytes(format.size());
  std::string out;
  std::size_t next = 0;
  for (auto at = format.find_first_of("{}"); at != std::string_view::npos; at = format.find_first_of("{}")) {
    const char brace = format[at];
    append(out, format.substr(0, at));
    format.remove_prefix(at + 1);
    if (take(format, brace)) {
      out += brace;
      continue;
    }
    const std::size_t end = format.find('}');
    if (brace == '}' || end == std::string_view::npos) throw Fault("the format has a single '{}'", brace);
    const std::string_view field = format.substr(0, end);
    format.remove_prefix(end + 1);
    std::string_view rest = field;
    const std::size_t index = field.empty() ? next++ : take_count(rest);
    const Value* value = rest.empty() && index < arguments.positional.size() ? &arguments.positional[index]
                                                                             : find_entry(arguments.named, field);
    if (value == nullptr) throw Fault("the format field {{{}}} has no value, or a form that is not supported", field);
    append(out, to_string(*value));
  }
  append(out, format);
  return out;
}

}  // namespace troupe::jinja
