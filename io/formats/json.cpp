#include <algorithm>
#include <array>
#include <set>
#include <utility>

#include <troupe/io/bounded_read.hpp>
#include <troupe/io/error.hpp>
#include <troupe/io/formats/as_written.hpp>
#include <troupe/io/formats/bounded_json.hpp>
#include <troupe/io/formats/json.hpp>
#include <troupe/io/limits.hpp>
#include <troupe/io/text/utf8.hpp>

namespace troupe {
namespace {

/// Returns the library's message without its error code and position.
std::string_view reason_of(const Json::exception& error) {
  const std::string_view message = error.what();
  const auto dash = message.find(" - ");
  return message.substr(dash == std::string_view::npos ? message.find("] ") + 2 : dash + 3, 200);
}

/// Names the line and the column of an error. With `as_written`, a float keeps its spelling.
template <class Value>
class Reader : public BoundedJson<Value> {
 public:
  Reader(Value& result, std::string_view text, std::string_view source, std::size_t first_line, bool as_written)
      : BoundedJson<Value>(result, fmt::format("{}, line {}", source, first_line)),
        text_(text),
        source_(source),
        first_line_(first_line),
        as_written_(as_written) {}

  bool number_float(double value, const std::string& spelling) {
    if (!as_written_) return BoundedJson<Value>::number_float(value, spelling);
    typename Value::binary_t bytes(std::vector<std::uint8_t>(spelling.begin(), spelling.end()));
    return this->binary(bytes);
  }

  bool parse_error(std::size_t byte, const std::string& /*token*/, const Json::exception& error) {
    const std::string_view before = text_.substr(0, std::max<std::size_t>(byte, 1) - 1),
                           at = text_.substr(before.size(), 1);
    std::string_view reason = reason_of(error);
    if ((at == "}" || at == "]") && trim_end(before).ends_with(',')) reason = "remove the comma before this bracket";
    if (at == "#") reason = "only a run file may have comments, and they start with //";
    throw InputError("{}, line {}, column {}: not valid JSON: {}", source_,
                     first_line_ + std::ranges::count(before, '\n'), before.size() - before.rfind('\n'), reason);
  }

 private:
  std::string_view text_, source_;
  std::size_t first_line_;
  bool as_written_;
};

/// Throws for a key that an object has twice, of which the library would keep the last.
// NOLINTBEGIN(bugprone-derived-method-shadowing-base-method): the parser is a template, and calls these.
struct RepeatedKeys : nlohmann::detail::json_sax_acceptor<Json> {
  bool start_object(std::size_t /*size*/) {
    open.emplace_back();
    return true;
  }
  bool end_object() {
    open.pop_back();
    return true;
  }
  bool key(const std::string& name) {
    if (open.back().insert(name).second) return true;
    throw InputError("{}: the key {} is there twice. Merge the two", source, to_text(name));
  }

  std::string_view source;
  std::vector<std::set<std::string>> open;
};
// NOLINTEND(bugprone-derived-method-shadowing-base-method)

struct Reading {
  std::size_t first_line = 1;
  bool as_written = false, has_comments = false;
};

template <class Value>
Value read(std::string_view text, std::string_view source, Reading how = {}) {
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) {
    throw InputError("{} is UTF-16. Save it as UTF-8", source);
  }
  Value value;
  Reader reader(value, text, source, how.first_line, how.as_written);
  Value::sax_parse(text, &reader, nlohmann::detail::input_format_t::json, /*strict=*/true, how.has_comments);
  return value;
}

Json as_object(std::string_view text, std::string_view source, Reading how) {
  Json value = trim(text).empty() ? Json() : read<Json>(text, source, how);
  if (!value.is_object()) throw InputError("{} must hold one JSON object, in {{ }}", source);
  return value;
}

}  // namespace

std::string with_plain_nulls(std::string_view text) {
  std::string out;
  for (bool quoted = false; !text.empty();) {
    constexpr auto words = std::to_array<std::string_view>({"NaN", "Infinity", "-Infinity"});
    const auto* word =
        std::ranges::find_if(words, [&](std::string_view one) { return !quoted && text.starts_with(one); });
    const std::string_view piece = word != words.end() ? *word : text.substr(0, quoted && text[0] == '\\' ? 2 : 1);
    if (piece == "\"") quoted = !quoted;
    out += word != words.end() ? "null" : piece;
    text.remove_prefix(piece.size());
  }
  return out;
}

Json parse_json(std::string_view text, std::string_view source, std::size_t first_line) {
  return read<Json>(text, source, {first_line});
}

nlohmann::json parse_sorted_json(std::string_view text, std::string_view source) {
  return read<nlohmann::json>(text, source);
}

Json parse_as_written(std::string_view text, std::string_view source, std::size_t first_line) {
  const bool is_plain = text.find("NaN") == std::string_view::npos && text.find("Infinity") == std::string_view::npos;
  const std::string mended = is_plain ? "" : with_plain_nulls(text);
  return read<Json>(is_plain ? text : mended, source, {first_line, /*as_written=*/true});
}

Json parse_json_object(std::string_view text, std::string_view source) { return as_object(text, source, {}); }

Json read_json_object(const fs::path& path) {
  return parse_json_object(read_bounded(path, max_json_bytes), path.string());
}

Json parse_typed_object(std::string_view text, std::string_view source) {
  Json object = as_object(text, source, {.has_comments = true});
  RepeatedKeys check{{}, source};
  Json::sax_parse(text, &check, Json::input_format_t::json, /*strict=*/true, /*ignore_comments=*/true);
  return object;
}

std::string to_text(const Json& value, int indent) {
  return value.dump(indent, ' ', false, Json::error_handler_t::replace);
}

void write_json(const fs::path& path, const Json& value) { write_file(path, to_text(value, 2) + '\n'); }

std::string unknown_version(const fs::path& path, const Json& found, std::int64_t known) {
  return fmt::format("{} has format version {}, and this Troupe reads {}. Upgrade Troupe", path.string(),
                     to_text(found), known);
}

}  // namespace troupe
