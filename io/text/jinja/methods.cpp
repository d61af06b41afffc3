#include <algorithm>
#include <map>

#include <troupe/io/text/jinja/builtins.hpp>
#include <troupe/io/text/jinja/formatting.hpp>
#include <troupe/io/text/jinja/operators.hpp>
#include <troupe/io/text/jinja/printing.hpp>
#include <troupe/io/text/jinja/strings.hpp>
#include <troupe/io/text/regex.hpp>

namespace troupe::jinja {
namespace {

using Table = std::map<std::string_view, Builtin>;
constexpr std::size_t npos = std::string_view::npos;

Value list_of(const std::vector<std::string>& parts) { return Value::list(Items(parts.begin(), parts.end())); }

template <Side side>
Value strip_method(const Value& self, const Arguments& arguments) {
  const Items given = arguments.bind({"chars"});
  return strip(self.string(), side, optional_string(given[0]));
}

template <auto cut>
Value split_method(const Value& self, const Arguments& arguments) {
  const Items given = arguments.bind({"sep", "maxsplit"});
  return list_of(cut(self.string(), optional_string(given[0]), given[1].is_none() ? -1 : given[1].integer()));
}

template <auto change>
Value case_method(const Value& self, const Arguments& arguments) {
  arguments.expect_none();
  return change(self.string());
}

std::string python_title(std::string_view text) {
  return to_title(text, [](char32_t code) { return !is_cased(code); });
}

bool has_affix(std::string_view text, Side side, const Value& affix) {
  spend_on_bytes(affix.string().size());
  return side == Side::start ? text.starts_with(affix.string()) : text.ends_with(affix.string());
}

template <Side side>
Value affix_method(const Value& self, const Arguments& arguments) {
  const Items given = arguments.bind({"affix", "start", "end"}, 1);
  const Value text = arguments.positional.size() > 1 ? get_slice(self, given[1], given[2], {}) : self;
  const auto is_there = [&](const Value& affix) { return has_affix(text.string(), side, affix); };
  return given[0].is(ListKind::tuple) ? std::ranges::any_of(given[0].items(), is_there) : is_there(given[0]);
}

template <Side side>
Value remove_affix(const Value& self, const Arguments& arguments) {
  const Value affix = arguments.only("affix");
  if (!has_affix(self.string(), side, affix)) return self;
  const std::size_t size = affix.string().size();
  return self.string().substr(side == Side::start ? size : 0, self.string().size() - size);
}

Value find_first(const Value& self, const Arguments& arguments) {
  const Items given = arguments.bind({"sub", "start"}, 1);
  const std::string_view text = self.string();
  const std::size_t from = given[1].is_none() ? 0 : get_slice(self, {}, given[1], {}).string().size();
  const std::size_t at = find_part(text, given[0].string(), from);
  return at == npos ? Value(-1) : Value(count_characters(text.substr(0, at)));
}

Value find_last(const Value& self, const Arguments& arguments) {
  const Value part = arguments.only("sub");
  if (part.string().empty()) return length(self);
  const auto halves = split_from_end(self.string(), part.string(), 1);
  return halves.size() == 1 ? Value(-1) : Value(count_characters(halves.front()));
}

Value index_of_part(const Value& self, const Arguments& arguments) {
  Value index = find_first(self, arguments);
  if (index.integer() < 0) throw Fault("the string does not hold that part");
  return index;
}

Value count_parts(const Value& self, const Arguments& arguments) {
  const Value part = arguments.only("sub");
  return part.string().empty() ? length(self) + 1 : split(self.string(), part.string(), -1).size() - 1;
}

Value partition(const Value& self, const Arguments& arguments) {
  const Value separator = arguments.only("sep");
  const auto halves = split(self.string(), separator.string(), 1);
  return Value::list(halves.size() == 1 ? Items{self, "", ""} : Items{halves[0], separator, halves[1]},
                     ListKind::tuple);
}

Value join(const Value& self, const Arguments& arguments) {
  const Value list = arguments.only("iterable").iterate();
  std::string out;
  for (const Value& item : list.items()) {
    if (&item != &list.items().front()) append(out, self.string());
    append(out, item.string());
  }
  return out;
}

Value replace_method(const Value& self, const Arguments& arguments) {
  const Items given = arguments.bind({"old", "new", "count"}, 2);
  return replace(self.string(), given[0].string(), given[1].string(), given[2].is_none() ? -1 : given[2].integer());
}

Value split_lines_method(const Value& self, const Arguments& arguments) {
  return list_of(split_lines(self.string(), arguments.bind({"keepends"})[0].truthy()));
}

Value format(const Value& self, const Arguments& arguments) { return format_braces(self.string(), arguments); }

constexpr std::string_view digits = R"(\A\d++\z)";
constexpr std::string_view letters = R"(\A\p{L}++\z)";
constexpr std::string_view letters_or_numbers = R"(\A[\p{L}\p{N}]++\z)";
constexpr std::string_view spaces = R"(\A[\p{White_Space}\x1C-\x1F]++\z)";
constexpr std::string_view lower_case = R"(\A(?=\P{Lowercase}*+.)[^\p{Uppercase}\p{Lt}]++\z)";
constexpr std::string_view upper_case = R"(\A(?=\P{Uppercase}*+.)[^\p{Lowercase}\p{Lt}]++\z)";

template <const std::string_view& pattern>
Value matches(const Value& self, const Arguments& arguments) {
  static const Regex regex(pattern);
  arguments.expect_none();
  spend_on_bytes(self.string().size() * 8);
  return regex.search(self.string());
}

const Table& string_methods() {
  static const Table table = {{"capitalize", case_method<capitalize>},
                              {"count", count_parts},
                              {"endswith", affix_method<Side::end>},
                              {"find", find_first},
                              {"format", format},
                              {"index", index_of_part},
                              {"isalnum", matches<letters_or_numbers>},
                              {"isalpha", matches<letters>},
                              {"isdigit", matches<digits>},
                              {"islower", matches<lower_case>},
                              {"isspace", matches<spaces>},
                              {"isupper", matches<upper_case>},
                              {"join", join},
                              {"lower", case_method<to_lower>},
                              {"lstrip", strip_method<Side::start>},
                              {"partition", partition},
                              {"removeprefix", remove_affix<Side::start>},
                              {"removesuffix", remove_affix<Side::end>},
                              {"replace", replace_method},
                              {"rfind", find_last},
                              {"rsplit", split_method<split_from_end>},
                              {"rstrip", strip_method<Side::end>},
                              {"split", split_method<split>},
                              {"splitlines", split_lines_method},
                              {"startswith", affix_method<Side::start>},
                              {"strip", strip_method<Side::both>},
                              {"title", case_method<python_title>},
                              {"upper", case_method<to_upper>}};
  return table;
}

Value get(const Value& self, const Arguments& arguments) {
  const Items given = arguments.bind({"key", "default"}, 1);
  const Value* found = find_entry(self.entries(), given[0]);
  return found == nullptr ? given[1] : *found;
}

Value items(const Value& self, const Arguments& arguments) {
  arguments.expect_none();
  return Value::list(entry_tuples(self));
}

template <auto half>
Value halves(const Value& self, const Arguments& arguments) {
  arguments.expect_none();
  Items out;
  for (const auto& entry : self.entries()) out.push_back(entry.*half);
  return Value::list(std::move(out));
}

Value copy(const Value& self, const Arguments& arguments) {
  arguments.expect_none();
  return self;
}

const Table& dict_methods() {
  static const Table table = {{"copy", copy},
                              {"get", get},
                              {"items", items},
                              {"keys", halves<&Entries::value_type::first>},
                              {"values", halves<&Entries::value_type::second>}};
  return table;
}

Value count_items(const Value& self, const Arguments& arguments) {
  return std::ranges::count(self.items(), arguments.only("value"));
}

Value index_of_item(const Value& self, const Arguments& arguments) {
  const auto found = std::ranges::find(self.items(), arguments.only("value"));
  if (found == self.items().end()) throw Fault("the list does not hold that item");
  return found - self.items().begin();
}

const Table& list_methods() {
  static const Table table = {{"copy", copy}, {"count", count_items}, {"index", index_of_item}};
  return table;
}

}  // namespace

std::optional<Value> find_method(const Value& owner, std::string_view name) {
  if (!owner.is_string() && !owner.is_dict() && !owner.is_list()) return std::nullopt;
  const Table& table = owner.is_string() ? string_methods() : owner.is_dict() ? dict_methods() : list_methods();
  const auto found = table.find(name);
  if (found == table.end()) return std::nullopt;
  const Builtin method = found->second;
  return Value::object({.call = [owner, method](const Arguments& arguments) { return method(owner, arguments); }},
                       owner);
}

Items entry_tuples(const Value& dict) {
  Items tuples;
  for (const auto& [key, value] : dict.entries()) tuples.push_back(Value::list({key, value}, ListKind::tuple));
  return tuples;
}

std::optional<std::string_view> optional_string(const Value& value) {
  return value.is_none() ? std::nullopt : std::optional<std::string_view>(value.string());
}

}  // namespace troupe::jinja
