#include <algorithm>
#include <array>
#include <utility>

#include <troupe/io/bounded_read.hpp>
#include <troupe/io/error.hpp>
#include <troupe/io/formats/as_written.hpp>
#include <troupe/io/formats/json.hpp>
#include <troupe/io/formats/json_builder.hpp>
#include <troupe/io/limits.hpp>

namespace troupe {
namespace {

/// The library's message without its error code and position.
std::string_view reason_of(const Json::exception& error) {
  const std::string_view message = error.what();
  const auto dash = message.find(" - ");
  return message.substr(dash == std::string_view::npos ? message.find("] ") + 2 : dash + 3, 200);
}

/// Hands the parser's events to a builder.
class Reader final : public Json::json_sax_t {
 public:
  Reader(JsonBuilder& builder, std::string_view text, std::string_view source, std::size_t first_line, bool as_written)
      : builder_(builder), text_(text), source_(source), first_line_(first_line), as_written_(as_written) {}

  bool null() override { return add(nullptr); }
  bool boolean(bool value) override { return add(value); }
  bool number_integer(number_integer_t value) override { return add(value); }
  bool number_unsigned(number_unsigned_t value) override { return add(value); }
  bool number_float(double value, const std::string& spelling) override {
    return add(as_written_ ? Json::binary(binary_t::container_type(spelling.begin(), spelling.end())) : Json(value));
  }
  bool string(std::string& value) override { return add(value); }
  bool binary(binary_t& /*value*/) override { return false; }
  bool start_object(std::size_t /*size*/) override { return open(Json::value_t::object); }
  bool start_array(std::size_t /*size*/) override { return open(Json::value_t::array); }
  bool end_object() override { return end_array(); }

  bool end_array() override {
    builder_.close();
    return true;
  }

  bool key(std::string& name) override {
    builder_.key(name);
    return true;
  }

  bool parse_error(std::size_t byte, const std::string& /*token*/, const Json::exception& error) override {
    const std::string_view before = text_.substr(0, std::max<std::size_t>(byte, 1) - 1);
    throw InputError("{}, line {}, column {}: not valid JSON: {}", source_,
                     first_line_ + std::ranges::count(before, '\n'), before.size() - before.rfind('\n'),
                     reason_of(error));
  }

 private:
  bool add(Json value) {
    builder_.add(std::move(value));
    return true;
  }

  bool open(Json::value_t type) {
    builder_.open(type);
    return true;
  }

  JsonBuilder& builder_;
  std::string_view text_, source_;
  std::size_t first_line_;
  bool as_written_;
};

Json build(JsonBuilder builder, std::string_view text, std::string_view source, std::size_t first_line,
           bool as_written = false) {
  Reader reader(builder, text, source, first_line, as_written);
  Json::sax_parse(text, &reader);
  return builder.take();
}

/// Python writes NaN, Infinity and -Infinity, which JSON does not have. They become null.
std::string without_non_numbers(std::string_view text) {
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

}  // namespace

Json parse_json(std::string_view text, std::string_view source, std::size_t first_line) {
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) {
    throw InputError("{} is UTF-16. Save it as UTF-8", source);
  }
  return build(JsonBuilder(fmt::format("{}, line {}", source, first_line)), text, source, first_line);
}

Json parse_as_written(std::string_view text, std::string_view source, std::size_t first_line) {
  const bool is_plain = text.find("NaN") == std::string_view::npos && text.find("Infinity") == std::string_view::npos;
  const std::string mended = is_plain ? "" : without_non_numbers(text);
  return build(JsonBuilder(fmt::format("{}, line {}", source, first_line)), is_plain ? text : mended, source,
               first_line, true);
}

Json parse_json_object(std::string_view text, std::string_view source) {
  const bool blank = text.find_first_not_of(" \t\r\n") == std::string_view::npos;
  Json value = blank ? Json() : parse_json(text, source);
  if (!value.is_object()) throw InputError("{} must hold one JSON object, in {{ }}", source);
  return value;
}

Json read_json_object(const fs::path& path) {
  return parse_json_object(read_bounded(path, max_json_bytes), path.string());
}

void refuse_repeated_keys(std::string_view text, std::string_view source) {
  build(JsonBuilder(std::string(source), JsonBuilder::RepeatedKeys::refused), text, source, 1);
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
