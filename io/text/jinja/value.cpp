#include <algorithm>

#include <troupe/io/text/jinja/strings.hpp>
#include <troupe/io/text/jinja/value.hpp>

namespace troupe::jinja {
namespace {

// A value's own allocations take about this much beside its content.
constexpr std::size_t overhead_bytes = 128;

}  // namespace

struct Value::UndefinedData {
  std::string reason;
  Held held{overhead_bytes + reason.size()};
};

struct Value::StringData {
  std::string text;
  bool markup;
  Held held{overhead_bytes + text.size()};
};

struct Value::ListData {
  Items items;
  ListKind kind;
  Extent extent;
  mutable std::size_t used = 0;  // Only a generator uses this, and it never outlives or leaves its render.
  Held held{overhead_bytes + items.capacity() * sizeof(Value)};
};

struct Value::DictData {
  Entries entries;
  Extent extent;
  Held held{overhead_bytes + entries.capacity() * sizeof(Entries::value_type)};
};

struct Value::ObjectData {
  Object object;
  Extent extent;
  Held held{overhead_bytes + sizeof(Object)};
};

template <class T>
Value Value::wrap(T data) {
  Value value;
  value.data_ = std::make_shared<const T>(std::move(data));
  return value;
}

void Value::Extent::include(const Value& part) {
  spend(1);
  const Extent inner = part.extent();
  depth = std::max(depth, inner.depth + 1);
  bytes += inner.bytes + sizeof(Value);
  if (depth > max_value_depth) throw Fault("a value is nested over {} levels deep", max_value_depth);
  check_size(bytes);
}

Value::Extent Value::extent() const {
  if (is_string()) return {0, string().size()};
  if (holds<List>()) return std::get<List>(data_)->extent;
  if (holds<Dict>()) return std::get<Dict>(data_)->extent;
  if (holds<Opaque>()) return std::get<Opaque>(data_)->extent;
  return {};
}

std::size_t Value::size_in_bytes() const { return extent().bytes; }

Value::Value(std::string text) {
  check_size(text.size());
  spend_on_bytes(text.size());
  data_ = std::make_shared<const StringData>(StringData{std::move(text), false});
}

Value Value::undefined(std::string reason) { return wrap(UndefinedData{std::move(reason)}); }

Value Value::markup(std::string text) {
  check_size(text.size());
  spend_on_bytes(text.size());
  return wrap(StringData{std::move(text), true});
}

Value Value::list(Items items, ListKind kind) {
  Extent extent;
  for (const Value& item : items) extent.include(item);
  return wrap(ListData{std::move(items), kind, extent});
}

Value Value::dict(Entries entries) {
  Extent extent;
  for (const auto& [key, value] : entries) {
    extent.include(key);
    extent.include(value);
  }
  return wrap(DictData{std::move(entries), extent});
}

Value Value::name_space(Entries& entries) {
  Value value;
  value.data_ = &entries;
  return value;
}

Value Value::object(Object object, const Value& captured) {
  Extent extent;
  extent.include(captured);
  return wrap(ObjectData{std::move(object), extent});
}

bool Value::is_markup() const { return is_string() && std::get<String>(data_)->markup; }
bool Value::is(ListKind kind) const { return holds<List>() && std::get<List>(data_)->kind == kind; }
bool Value::is_list() const { return holds<List>() && !is(ListKind::generator); }

std::int64_t Value::integer() const {
  if (!is_integer()) fail_expected("an integer");
  return is_bool() ? static_cast<std::int64_t>(std::get<bool>(data_)) : std::get<std::int64_t>(data_);
}

double Value::number() const {
  if (!is_number()) fail_expected("a number");
  return is_float() ? std::get<double>(data_) : static_cast<double>(integer());
}

const std::string& Value::string() const {
  if (!is_string()) fail_expected("a string");
  return std::get<String>(data_)->text;
}

const Items& Value::items() const {
  if (!is_list()) fail_expected("a list");
  return std::get<List>(data_)->items;
}

const Entries& Value::entries() const {
  if (!is_dict()) fail_expected("a dict");
  return std::get<Dict>(data_)->entries;
}

Entries* Value::as_namespace() const { return holds<Entries*>() ? std::get<Entries*>(data_) : nullptr; }
const Object* Value::as_object() const { return holds<Opaque>() ? &std::get<Opaque>(data_)->object : nullptr; }

bool Value::truthy() const {
  if (is_number()) return number() != 0;
  if (is_string()) return !string().empty();
  if (is_list()) return !items().empty();
  if (is_dict()) return !entries().empty();
  return !is_none() && !is_undefined();
}

Value Value::iterate(std::size_t limit) const {
  if (is_list()) return *this;
  Items visited;
  if (is_string()) {
    for (const std::string_view character : characters(string(), limit)) visited.emplace_back(character);
  } else if (is_dict()) {
    for (const auto& entry : entries()) visited.push_back(entry.first);
  } else if (holds<List>()) {
    const ListData& generator = *std::get<List>(data_);
    while (generator.used < generator.items.size() && visited.size() < limit) {
      visited.push_back(generator.items[generator.used++]);
    }
  } else if (!is_undefined()) {
    fail_expected("something to loop over");
  }
  return list(std::move(visited));
}

std::string_view Value::type_name() const {
  if (is_undefined()) return "an undefined value";
  if (is_none()) return "none";
  if (is_number()) return is_bool() ? "a boolean" : is_float() ? "a float" : "an integer";
  if (is_string()) return "a string";
  if (holds<List>()) return is(ListKind::list) ? "a list" : is(ListKind::tuple) ? "a tuple" : "a generator";
  if (is_dict()) return "a dict";
  return holds<Opaque>() ? "a function or loop object" : "a namespace";
}

void Value::require_defined() const {
  if (is_undefined()) throw Fault("{}", std::get<Undefined>(data_)->reason);
}

void Value::fail_expected(std::string_view what) const {
  require_defined();
  throw Fault("expected {}, but got {}", what, type_name());
}

bool operator==(const Value& left, const Value& right) {
  if (left.is_string() && right.is_string()) {
    spend_on_bytes(std::min(left.string().size(), right.string().size()));
    return left.string() == right.string();
  }
  spend(1);
  if (left.is_integer() && right.is_integer()) return left.integer() == right.integer();
  if (left.is_number() && right.is_number()) return left.number() == right.number();
  if (left.type_name() != right.type_name() || left.is(ListKind::generator)) return false;
  if (left.is_list()) return left.items() == right.items();
  if (left.is_dict()) {
    return left.entries().size() == right.entries().size() &&
           std::ranges::all_of(left.entries(), [&](const auto& entry) {
             const Value* other = find_entry(right.entries(), entry.first);
             return other != nullptr && *other == entry.second;
           });
  }
  return left.as_namespace() == right.as_namespace() && left.as_object() == right.as_object();
}

const Value* find_entry(const Entries& entries, const Value& key) {
  for (const auto& [name, value] : entries) {
    if (name == key) return &value;
  }
  return nullptr;
}

void set_entry(Entries& entries, const Value& key, Value value) {
  const auto found = std::ranges::find_if(entries, [&](const auto& entry) { return entry.first == key; });
  if (found == entries.end()) {
    entries.emplace_back(key, std::move(value));
  } else {
    found->second = std::move(value);
  }
}

std::vector<std::optional<Value>> Arguments::match(const std::vector<std::string_view>& names,
                                                   std::size_t required) const {
  if (positional.size() > names.size()) {
    throw Fault("the call takes at most {} arguments, but got {}", names.size(), positional.size());
  }
  std::vector<std::optional<Value>> values(positional.begin(), positional.end());
  values.resize(names.size());
  for (const auto& [key, value] : named) {
    spend_on_bytes(names.size() * sizeof(std::string_view));
    const auto index = static_cast<std::size_t>(std::ranges::find(names, key.string()) - names.begin());
    if (index == names.size()) throw Fault("the call takes no argument '{}'", key.string());
    if (values[index]) throw Fault("the argument '{}' is given twice", key.string());
    values[index] = value;
  }
  for (std::size_t i = 0; i < required; ++i) {
    if (!values[i]) throw Fault("the call needs the argument '{}'", names[i]);
  }
  return values;
}

Items Arguments::bind(const std::vector<std::string_view>& names, std::size_t required) const {
  Items values;
  for (const auto& value : match(names, required)) values.push_back(value.value_or(Value()));
  return values;
}

}  // namespace troupe::jinja
