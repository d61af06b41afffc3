#include <algorithm>
#include <cmath>

#include <utf8proc.h>

#include <troupe/io/text/jinja/operators.hpp>
#include <troupe/io/text/jinja/printing.hpp>
#include <troupe/io/text/jinja/strings.hpp>
#include <troupe/io/text/utf8.hpp>

namespace troupe::jinja {
namespace {

std::string float_text(double number) {
  if (std::isnan(number)) return "nan";
  // fmt picks the same digits as Python, and switches to an exponent at the same sizes.
  std::string text = fmt::format("{}", number);
  if (text.find_first_of(".ei") == std::string::npos) text += ".0";
  return text;
}

bool is_printable(char32_t code) {
  const auto category = utf8proc_category(static_cast<utf8proc_int32_t>(code));
  return code == ' ' || (category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS);
}

std::string python_escape(std::uint32_t code) {
  if (code < 0x100) return fmt::format("\\x{:02x}", code);
  return code < 0x10000 ? fmt::format("\\u{:04x}", code) : fmt::format("\\U{:08x}", code);
}

std::string json_escape(std::uint32_t code) {
  if (code == '\b' || code == '\f') return code == '\b' ? "\\b" : "\\f";
  if (code < 0x10000) return fmt::format("\\u{:04x}", code);
  return fmt::format("\\u{:04x}\\u{:04x}", 0xD800 + ((code - 0x10000) >> 10), 0xDC00 + (code & 0x3FF));
}

template <class Plain>
std::string quoted(std::string_view text, char quote, Plain is_plain, std::string (*escape)(std::uint32_t)) {
  spend_on_bytes(text.size() * 8);
  std::string out(1, quote);
  while (!text.empty()) {
    const Utf8Char next = first_char(text);
    if (text.front() == quote || next.code == '\\') out += '\\';
    if (next.code == '\n' || next.code == '\r' || next.code == '\t') {
      out += next.code == '\n' ? "\\n" : next.code == '\r' ? "\\r" : "\\t";
    } else if (is_plain(next.code)) {
      out += text.substr(0, next.size);
    } else {
      append(out, escape(next.code));
    }
    text.remove_prefix(next.size);
  }
  return out + quote;
}

std::string string_repr(std::string_view text) {
  const bool double_quotes = text.find('\'') != std::string_view::npos && text.find('"') == std::string_view::npos;
  return quoted(text, double_quotes ? '"' : '\'', is_printable, python_escape);
}

class JsonWriter {
 public:
  JsonWriter(const JsonStyle& style, std::string& out) : style_(style), out_(out) {}

  void write(const Value& value) {
    if (value.is_list()) {
      write_members("[]", value.items(), [&](const Value& item) { write(item); });
    } else if (value.is_dict()) {
      Entries entries = value.entries();
      if (style_.sort_keys) std::ranges::stable_sort(entries, less, &Entries::value_type::first);
      write_members("{}", entries, [&](const auto& entry) {
        write_string(entry.first.is_string() ? entry.first.string() : scalar(entry.first));
        append(out_, style_.key_separator);
        write(entry.second);
      });
    } else if (value.is_string()) {
      write_string(value.string());
    } else {
      append(out_, scalar(value));
    }
  }

 private:
  static std::string scalar(const Value& value) {
    if (value.is_none()) return "null";
    if (value.is_bool()) return value.truthy() ? "true" : "false";
    if (!value.is_number()) value.fail_expected("a value that JSON can hold");
    if (std::isinf(value.number())) return value.number() < 0 ? "-Infinity" : "Infinity";
    return std::isnan(value.number()) ? "NaN" : to_repr(value);
  }

  void write_string(std::string_view text) {
    const auto is_plain = [&](char32_t code) { return code >= ' ' && (!style_.ensure_ascii || code < 0x7F); };
    append(out_, quoted(text, '"', is_plain, json_escape));
  }

  template <class Members, class Write>
  void write_members(std::string_view brackets, const Members& members, Write write_member) {
    out_ += brackets.front();
    ++depth_;
    for (const auto& member : members) {
      if (&member != &members.front()) append(out_, style_.item_separator);
      break_line();
      write_member(member);
    }
    --depth_;
    if (!members.empty()) break_line();
    out_ += brackets.back();
  }

  void break_line() {
    if (!style_.indent) return;
    out_ += '\n';
    for (int i = 0; i < depth_; ++i) append(out_, *style_.indent);
  }

  const JsonStyle& style_;
  std::string& out_;
  int depth_ = 0;
};

}  // namespace

std::string to_string(const Value& value) {
  if (value.is_undefined()) return {};
  if (!value.is_string()) return to_repr(value);
  spend_on_bytes(value.string().size());
  return value.string();
}

std::string to_repr(const Value& value) {
  if (value.is_undefined()) return "Undefined";
  if (value.is_none()) return "None";
  if (value.is_bool()) return value.truthy() ? "True" : "False";
  if (value.is_number()) return value.is_float() ? float_text(value.number()) : std::to_string(value.integer());
  if (value.is_string()) return string_repr(value.string());
  std::string inner;
  if (value.is_dict()) {
    for (const auto& [key, item] : value.entries()) {
      append(inner, fmt::format("{}{}: {}", inner.empty() ? "" : ", ", to_repr(key), to_repr(item)));
    }
    return '{' + inner + '}';
  }
  // Python would print an address, which no prompt wants.
  if (!value.is_list()) throw Fault("cannot print {}", value.type_name());
  for (const Value& item : value.items()) append(inner, (inner.empty() ? "" : ", ") + to_repr(item));
  if (value.is(ListKind::list)) return '[' + inner + ']';
  return '(' + inner + (value.items().size() == 1 ? ",)" : ")");
}

std::string to_json_text(const Value& value, const JsonStyle& style) {
  std::string out;
  JsonWriter(style, out).write(value);
  return out;
}

}  // namespace troupe::jinja
