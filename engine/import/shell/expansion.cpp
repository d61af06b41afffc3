#include <algorithm>
#include <cstdlib>

#include <fmt/ranges.h>
#include <fnmatch.h>

#include <troupe/engine/import/shell/conditions.hpp>
#include <troupe/engine/import/shell/expansion.hpp>
#include <troupe/io/limits.hpp>
#include <troupe/io/text/regex.hpp>
#include <troupe/io/text/utf8.hpp>

namespace troupe::shell {

/// The fields that one word has given so far.
struct Expander::Fields {
  enum class Use : std::uint8_t { arguments, text, pattern };

  Use use;
  Strings all;
  /// Whether more text would belong to the last field.
  bool is_open = false;

  void add(std::string_view text, bool is_quoted, bool may_split) {
    if (is_quoted) open();
    for (const char c : text) {
      if (use == Use::arguments && may_split && !is_quoted && (c == ' ' || c == '\t' || c == '\n')) {
        is_open = false;
        continue;
      }
      open();
      if (use == Use::pattern && is_quoted) all.back() += '\\';
      all.back() += c;
    }
  }

  void open() {
    if (!std::exchange(is_open, true)) all.emplace_back();
  }
};

void Expander::spend(std::size_t bytes) {
  constexpr std::size_t limit = (std::size_t{64} << 20) / budget_divisor, each_step = 64;
  spent_ += bytes + each_step;
  if (spent_ > limit) host_.refuse("the script takes too many steps, or makes too much text");
}

Strings Expander::fields_of(const std::vector<Word>& words) {
  Fields fields{Fields::Use::arguments};
  for (const Word& word : words) {
    fields.is_open = false;
    expand(word, fields, false);
  }
  return std::move(fields.all);
}

std::string Expander::text_of(const Word& word, bool as_pattern) {
  Fields fields{as_pattern ? Fields::Use::pattern : Fields::Use::text};
  expand(word, fields, false);
  return fmt::format("{}", fmt::join(fields.all, " "));
}

std::string Expander::arithmetic_of(const Word& expression) {
  const std::string text = to_valid_utf8(text_of(expression));
  const auto result = compute(text, [&](const std::string& name) {
    const Strings values = lookup(name);
    return values.empty() ? "" : values[0];
  });
  if (result) return std::to_string(*result);
  static const Regex assigned(R"((?<=\+\+|--)[a-zA-Z_]\w*+|\b[a-zA-Z_]\w*+(?= *+(?:[-+*/%]?=(?!=)|\+\+|--)))");
  std::vector<std::string_view> names;
  Regex::Budget budget(text);
  assigned.find_all(text, names, budget);
  for (const std::string_view name : names) variables[std::string(name)] = {std::string(unknown)};
  return std::string(unknown);
}

void Expander::assign(const Assignment& assignment) {
  Strings added = assignment.is_array ? fields_of(assignment.values) : Strings{text_of(assignment.values[0])};
  Strings values = assignment.appends ? lookup(assignment.name, "@") : Strings();
  if (assignment.is_array || values.empty()) {
    std::ranges::move(added, std::back_inserter(values));
  } else {
    values[0] += added[0];
  }
  variables[assignment.name] = std::move(values);
}

void Expander::expand(const Word& word, Fields& fields, bool splits_text) {
  for (const Piece& piece : word) {
    spend(piece.text.size());
    switch (piece.kind) {
      case Piece::Kind::text:
        fields.add(piece.text, piece.is_quoted, splits_text);
        break;
      case Piece::Kind::variable:
        expand_variable(piece, fields);
        break;
      case Piece::Kind::output:
        fields.add(host_.output_of(piece.commands[0]), piece.is_quoted, true);
        break;
      case Piece::Kind::arithmetic:
        fields.add(arithmetic_of(piece.operand), true, false);
        break;
    }
  }
}

void Expander::expand_variable(const Piece& piece, Fields& fields) {
  Strings values = lookup(piece.text, piece.index);
  const bool is_list = piece.text == "@" || piece.index == "@", is_one = !is_list && values.size() == 1;
  const bool has_colon = piece.operation.starts_with(':');
  const bool is_set = !values.empty() && !(has_colon && values == Strings{""});
  const std::string operation = piece.operation.substr(has_colon ? 1 : 0);
  if (operation == (is_set ? "+" : "-")) {
    fields.add("", piece.is_quoted, false);
    return expand(piece.operand, fields, true);
  }
  if (operation == "+") {
    values.clear();
  } else if (operation == "=" && !is_set) {
    values = variables[piece.text] = {text_of(piece.operand)};
  } else if (operation == "?" && !is_set) {
    host_.refuse(fmt::format("the script needs {} in the environment: {}", piece.text, text_of(piece.operand)));
  } else if (operation == "length") {
    values = {std::to_string(is_one ? values[0].size() : values.size())};
  } else if (operation.starts_with('#') || operation.starts_with('%')) {
    for (std::string& value : values) value = without_affix(value, piece);
  } else if (operation.size() > 1 || (operation.empty() && !piece.operand.empty())) {
    values = {std::string(unknown)};
  } else if (values.empty() && !is_list && piece.text != "*") {
    host_.assume(fmt::format("The variable {} is not set, and so is empty.", piece.text));
  }
  if (!is_list) values = {fmt::format("{}", fmt::join(values, " "))};
  for (const std::string& value : values) {
    if (&value != values.data()) fields.is_open = false;
    fields.add(value, piece.is_quoted, true);
  }
}

Strings Expander::lookup(const std::string& name, const std::string& index) {
  if (name == "#") return {std::to_string(variables["@"].size())};
  if (name == "$" || name == "!" || name == "?" || name == "RANDOM") return {std::string(unknown)};
  const bool is_argument = !name.empty() && name[0] >= '1' && name[0] <= '9';
  Strings values;
  if (const auto found = variables.find(is_argument || name == "*" ? "@" : name); found != variables.end()) {
    values = found->second;
  } else if (const char* value = std::getenv(name.c_str())) {
    values = {value};
  }
  for (const std::string& value : values) spend(value.size());
  if (name == "@" || name == "*" || index == "@" || index == "*") return values;
  if (values == Strings{std::string(unknown)} || index.find_first_not_of("0123456789") != std::string::npos)
    return {std::string(unknown)};
  const std::size_t place = std::strtoull((is_argument ? name : index).c_str(), nullptr, 10) - (is_argument ? 1 : 0);
  return place < values.size() ? Strings{values[place]} : Strings();
}

std::string Expander::without_affix(const std::string& text, const Piece& piece) {
  const std::string pattern = text_of(piece.operand, true);
  if (is_unknown(text)) return std::string(unknown);
  const bool is_prefix = piece.operation[0] == '#', is_longest = piece.operation.size() == 2;
  for (std::size_t i = 0; i <= text.size(); ++i) {
    spend(text.size() + pattern.size());
    const std::size_t length = is_longest ? text.size() - i : i, cut = is_prefix ? length : text.size() - length;
    const std::string head = text.substr(0, cut), tail = text.substr(cut);
    if (fnmatch(pattern.c_str(), (is_prefix ? head : tail).c_str(), 0) == 0) return is_prefix ? tail : head;
  }
  return text;
}

}  // namespace troupe::shell
