#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include <troupe/io/text/jinja/limits.hpp>

namespace troupe::jinja {

class Value;
class Arguments;
using Items = std::vector<Value>;
using Entries = std::vector<std::pair<Value, Value>>;

/// Python's sequences differ in how they print and compare. A generator is always true and can be read once.
enum class ListKind : std::uint8_t { list, tuple, generator };

/// A function, a macro or `loop`. Either member may be empty.
struct Object {
  std::function<Value(const Arguments&)> call;
  std::function<Value(std::string_view)> attribute;
};

/// A Python value. It is cheap to copy, and only a namespace's entries ever change.
class Value {
 public:
  /// Makes None.
  Value() = default;
  template <std::integral T>
  Value(T number) : data_(std::conditional_t<std::same_as<T, bool>, bool, std::int64_t>(number)) {}
  Value(double number) : data_(number) {}
  Value(std::string text);
  Value(std::string_view text) : Value(std::string(text)) {}
  Value(const char* text) : Value(std::string(text)) {}

  /// Makes an undefined value. `reason` becomes the error if the value is used for more than a test, a loop or
  /// printing.
  static Value undefined(std::string reason);
  /// Makes a string that is marked as safe HTML, so `+` escapes whatever is added to it.
  static Value markup(std::string text);
  static Value list(Items items, ListKind kind = ListKind::list);
  /// Makes a dict. The keys must differ.
  static Value dict(Entries entries);
  /// Makes a namespace. The render owns `entries`, because a namespace can hold itself.
  static Value name_space(Entries& entries);
  /// Makes an object. `captured` is the value that the object's functions hold, if any.
  static Value object(Object object, const Value& captured = {});

  bool is_undefined() const { return holds<Undefined>(); }
  bool is_none() const { return holds<std::monostate>(); }
  bool is_bool() const { return holds<bool>(); }
  /// Returns true for booleans too, as in Python.
  bool is_integer() const { return holds<std::int64_t>() || is_bool(); }
  bool is_float() const { return holds<double>(); }
  bool is_number() const { return is_integer() || is_float(); }
  bool is_string() const { return holds<String>(); }
  bool is_markup() const;
  /// Whether the value is a list or a tuple.
  bool is_list() const;
  bool is(ListKind kind) const;
  bool is_dict() const { return holds<Dict>(); }
  bool is_iterable() const { return is_undefined() || is_string() || holds<List>() || is_dict(); }

  // These throw Fault for a value of another type.
  std::int64_t integer() const;
  double number() const;
  const std::string& string() const;
  const Items& items() const;
  const Entries& entries() const;

  // These return null for a value of another type.
  Entries* as_namespace() const;
  const Object* as_object() const;

  bool truthy() const;
  /// Returns what a loop would visit, up to `limit` items, as a list or tuple. It uses up that much of a generator.
  Value iterate(std::size_t limit = max_size) const;
  /// Returns the bytes of the value with all that it holds, counting a shared part each time.
  std::size_t size_in_bytes() const;
  std::string_view type_name() const;

  /// Throws Fault with the reason if the value is undefined.
  void require_defined() const;
  [[noreturn]] void fail_expected(std::string_view what) const;

 private:
  struct UndefinedData;
  struct StringData;
  struct ListData;
  struct DictData;
  struct ObjectData;
  using Undefined = std::shared_ptr<const UndefinedData>;
  using String = std::shared_ptr<const StringData>;
  using List = std::shared_ptr<const ListData>;
  using Dict = std::shared_ptr<const DictData>;
  using Opaque = std::shared_ptr<const ObjectData>;

  /// The size and the depth of a value. Bounding both makes every walk over a value, and its destruction, safe.
  struct Extent {
    int depth = 0;
    std::size_t bytes = 0;
    void include(const Value& part);
  };

  template <class T>
  bool holds() const {
    return std::holds_alternative<T>(data_);
  }
  template <class T>
  static Value wrap(T data);
  Extent extent() const;

  std::variant<std::monostate, bool, std::int64_t, double, Undefined, String, List, Dict, Opaque, Entries*> data_;
};

/// Implements Python's `==`.
bool operator==(const Value& left, const Value& right);

/// Returns the value of the entry with this key, or null if there is none.
const Value* find_entry(const Entries& entries, const Value& key);
void set_entry(Entries& entries, const Value& key, Value value);

/// The arguments of one call.
class Arguments {
 public:
  Items positional;
  Entries named;

  /// Matches the arguments to parameters as Python does. The first `required` must be given.
  std::vector<std::optional<Value>> match(const std::vector<std::string_view>& names, std::size_t required = 0) const;

  /// Works as match() does, but gives None for each argument that is left out.
  Items bind(const std::vector<std::string_view>& names, std::size_t required = 0) const;

  /// Returns the argument of a call that takes just one.
  Value only(std::string_view name) const { return bind({name}, 1).front(); }

  void expect_none() const { match({}); }
};

}  // namespace troupe::jinja
