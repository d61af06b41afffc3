#include <algorithm>
#include <cmath>
#include <compare>

#include <troupe/io/text/jinja/builtins.hpp>
#include <troupe/io/text/jinja/formatting.hpp>
#include <troupe/io/text/jinja/operators.hpp>
#include <troupe/io/text/jinja/printing.hpp>
#include <troupe/io/text/jinja/strings.hpp>

namespace troupe::jinja {
namespace {

[[noreturn]] void fail_operands(std::string_view name, const Value& left, const Value& right) {
  left.require_defined();
  right.require_defined();
  throw Fault("cannot apply '{}' to {} and {}", name, left.type_name(), right.type_name());
}

ListKind kind_of(const Value& list) { return list.is(ListKind::tuple) ? ListKind::tuple : ListKind::list; }

bool same_kind_of_list(const Value& left, const Value& right) { return left.is_list() && right.is(kind_of(left)); }

std::partial_ordering compare(std::string_view name, const Value& left, const Value& right) {
  spend(1);
  if (left.is_integer() && right.is_integer()) return left.integer() <=> right.integer();
  if (left.is_number() && right.is_number()) return left.number() <=> right.number();
  if (left.is_string() && right.is_string()) {
    spend_on_bytes(std::min(left.string().size(), right.string().size()));
    return left.string() <=> right.string();
  }
  if (!same_kind_of_list(left, right)) fail_operands(name, left, right);
  const auto [a, b] = std::ranges::mismatch(left.items(), right.items());
  if (a == left.items().end() || b == right.items().end()) return left.items().size() <=> right.items().size();
  return compare(name, *a, *b);
}

std::int64_t integer_arithmetic(std::string_view name, std::int64_t a, std::int64_t b) {
  std::int64_t result = 1;
  bool overflow = false;
  if (name == "+") {
    overflow = __builtin_add_overflow(a, b, &result);
  } else if (name == "-") {
    overflow = __builtin_sub_overflow(a, b, &result);
  } else if (name == "*") {
    overflow = __builtin_mul_overflow(a, b, &result);
  } else if (name == "**") {
    // Past 64 factors only 0, 1 and -1 are left, for which the parity is all that counts.
    for (auto n = std::min(b, 64 + b % 2); n > 0 && !overflow; --n)
      overflow = __builtin_mul_overflow(result, a, &result);
  } else if (b == -1) {  // The lowest integer divided by -1 would trap.
    return name == "%" ? 0 : integer_arithmetic("-", 0, a);
  } else {
    const bool round_down = a % b != 0 && (a < 0) != (b < 0);
    result = name == "%" ? a % b + (round_down ? b : 0) : a / b - (round_down ? 1 : 0);
  }
  if (overflow) throw Fault("an integer grows over 64 bits");
  return result;
}

double float_arithmetic(std::string_view name, double a, double b) {
  if (name == "+") return a + b;
  if (name == "-") return a - b;
  if (name == "*") return a * b;
  if (name == "/") return a / b;
  if (name == "**") return std::pow(a, b);
  double rest = std::fmod(a, b);
  if (rest != 0 && (rest < 0) != (b < 0)) rest += b;
  return name == "%" ? std::copysign(rest, b) : std::round((a - rest) / b);
}

Value arithmetic(std::string_view name, const Value& left, const Value& right) {
  if ((name == "/" || name == "//" || name == "%") && right.number() == 0) throw Fault("division by zero");
  const bool whole = left.is_integer() && right.is_integer() && name != "/" && (name != "**" || right.integer() >= 0);
  if (whole) return integer_arithmetic(name, left.integer(), right.integer());
  return float_arithmetic(name, left.number(), right.number());
}

Value add(const Value& left, const Value& right) {
  if (left.is_string() && right.is_string()) {
    if (!left.is_markup() && !right.is_markup()) return left.string() + right.string();
    const auto safe = [](const Value& text) { return text.is_markup() ? text.string() : escape_html(text.string()); };
    return Value::markup(safe(left) + safe(right));
  }
  if (!same_kind_of_list(left, right)) fail_operands("+", left, right);
  Items items = left.items();
  items.insert(items.end(), right.items().begin(), right.items().end());
  return Value::list(std::move(items), kind_of(left));
}

Value repeat(const Value& value, const Value& times) {
  if (!value.is_string() && !value.is_list()) fail_operands("*", value, times);
  const std::size_t count = value.truthy() ? std::clamp<std::int64_t>(times.integer(), 0, max_size + 1) : 0;
  check_size(count * value.size_in_bytes());
  if (value.is_string()) {
    spend(count / 4);
    std::string text;
    for (std::size_t i = 0; i < count; ++i) text += value.string();
    return text;
  }
  Items items;
  for (std::size_t i = 0; i < count; ++i) items.insert(items.end(), value.items().begin(), value.items().end());
  return Value::list(std::move(items), kind_of(value));
}

Value missing(const Value& owner, const Value& key) {
  const std::string shown = key.is_string() || key.is_number() ? to_repr(key) : std::string(key.type_name());
  return Value::undefined(fmt::format("{} has no {:.100}", owner.type_name(), shown));
}

std::optional<Value> find_member(const Value& owner, const Value& name) {
  if (!name.is_string()) return std::nullopt;
  if (const Entries* entries = owner.as_namespace()) {
    const Value* found = find_entry(*entries, name);
    return found == nullptr ? std::nullopt : std::optional(*found);
  }
  if (const Object* object = owner.as_object(); object != nullptr && object->attribute) {
    return object->attribute(name.string());
  }
  return find_method(owner, name.string());
}

std::optional<Value> find_item(const Value& owner, const Value& key) {
  if (owner.is_dict()) {
    const Value* found = find_entry(owner.entries(), key);
    return found == nullptr ? std::nullopt : std::optional(*found);
  }
  if (!key.is_integer() || (!owner.is_list() && !owner.is_string())) return std::nullopt;
  const auto size = static_cast<std::int64_t>(length(owner));
  const std::int64_t index = key.integer() + (key.integer() < 0 ? size : 0);
  if (index < 0 || index >= size) return std::nullopt;
  return owner.is_list() ? owner.items()[index] : Value(characters(owner.string(), index + 1).back());
}

}  // namespace

Value apply_operator(std::string_view name, const Value& left, const Value& right) {
  if (name == "==") return left == right;
  if (name == "!=") return left != right;
  if (name == "~") return to_string(left) + to_string(right);
  if (name == "in") return contains(right, left);
  if (name == "not in") return !contains(right, left);
  if (name == "<") return std::is_lt(compare(name, left, right));
  if (name == "<=") return std::is_lteq(compare(name, left, right));
  if (name == ">") return std::is_gt(compare(name, left, right));
  if (name == ">=") return std::is_gteq(compare(name, left, right));
  if (left.is_number() && right.is_number()) return arithmetic(name, left, right);
  if (name == "+") return add(left, right);
  if (name == "*") return left.is_integer() ? repeat(right, left) : repeat(left, right);
  if (name != "%" || !left.is_string()) fail_operands(name, left, right);
  return format_percent(left.string(), right.is(ListKind::tuple) ? right.items() : Items{right});
}

bool less(const Value& left, const Value& right) { return std::is_lt(compare("<", left, right)); }

bool contains(const Value& container, const Value& item) {
  if (container.is_string()) return find_part(container.string(), item.string()) != std::string_view::npos;
  if (container.is_dict()) return find_entry(container.entries(), item) != nullptr;
  const Value list = container.iterate();
  return std::ranges::find(list.items(), item) != list.items().end();
}

std::size_t length(const Value& value) {
  if (value.is_undefined()) return 0;
  if (value.is_string()) return count_characters(value.string());
  if (value.is_dict()) return value.entries().size();
  if (!value.is_list()) value.fail_expected("something with a length");
  return value.items().size();
}

std::int64_t to_integer(double number) {
  if (std::isnan(number) || std::abs(number) >= 0x1p63) throw Fault("{} does not fit an integer of 64 bits", number);
  return static_cast<std::int64_t>(number);
}

Value get_attribute(const Value& owner, const Value& name) {
  owner.require_defined();
  if (auto member = find_member(owner, name)) return *std::move(member);
  if (auto item = find_item(owner, name)) return *std::move(item);
  return missing(owner, name);
}

Value get_item(const Value& owner, const Value& key) {
  owner.require_defined();
  if (auto item = find_item(owner, key)) return *std::move(item);
  if (auto member = find_member(owner, key)) return *std::move(member);
  return missing(owner, key);
}

Value get_slice(const Value& owner, const Value& start, const Value& stop, const Value& step) {
  if (!owner.is_string() && !owner.is_list()) owner.fail_expected("a string or a list to slice");
  const auto size = static_cast<std::int64_t>(length(owner));
  const std::int64_t stride = step.is_none() ? 1 : std::clamp(step.integer(), -size - 1, size + 1);
  if (stride == 0) throw Fault("the step of a slice cannot be 0");
  const std::int64_t lowest = stride > 0 ? 0 : -1;
  const auto bound = [&](const Value& given, bool high_by_default) {
    if (given.is_none()) return high_by_default ? lowest + size : lowest;
    return std::clamp(given.integer() + (given.integer() < 0 ? size : 0), lowest, lowest + size);
  };
  const auto visit = [&](auto take) {
    const std::int64_t end = bound(stop, stride > 0);
    for (std::int64_t i = bound(start, stride < 0); stride > 0 ? i < end : i > end; i += stride) take(i);
  };
  if (owner.is_string()) {
    const auto parts = characters(owner.string());
    std::string text;
    visit([&](std::int64_t i) { text += parts[i]; });
    return text;
  }
  Items items;
  visit([&](std::int64_t i) { items.push_back(owner.items()[i]); });
  return Value::list(std::move(items), kind_of(owner));
}

}  // namespace troupe::jinja
