#include <array>

#include <troupe/io/text/jinja/builtins.hpp>
#include <troupe/io/text/jinja/printing.hpp>
#include <troupe/io/text/utf8.hpp>

namespace troupe::jinja {
namespace {

// This is the bound of Jinja's sandbox.
constexpr std::size_t max_range = 100'000;

Value range(const Arguments& arguments) {
  const Items given = arguments.bind({"start", "stop", "step"}, 1);
  const std::int64_t stop = given[given[1].is_none() ? 0 : 1].integer();
  const std::int64_t step = given[2].is_none() ? 1 : given[2].integer();
  if (step == 0) throw Fault("the step of a range cannot be 0");
  Items items;
  for (std::int64_t i = given[1].is_none() ? 0 : given[0].integer(); step > 0 ? i < stop : i > stop;) {
    if (items.size() == max_range) throw Fault("a range has over {} items", max_range);
    items.emplace_back(i);
    if (__builtin_add_overflow(i, step, &i)) break;
  }
  return Value::list(std::move(items));
}

/// Returns the entries of Python's `dict(...)`.
Entries collect(const Arguments& arguments) {
  if (arguments.positional.size() > 1) throw Fault("the call takes at most 1 argument without a name");
  Entries entries;
  for (const Value& source : arguments.positional) {
    const Value pairs = source.is_dict() ? Value::list(entry_tuples(source)) : source.iterate();
    for (const Value& pair : pairs.items()) {
      if (pair.items().size() != 2) throw Fault("expected pairs of a key and a value");
      set_entry(entries, pair.items()[0], pair.items()[1]);
    }
  }
  for (const auto& [key, value] : arguments.named) set_entry(entries, key, value);
  return entries;
}

Value format_time(const std::tm& time, const std::string& format) {
  std::array<char, 4096> buffer{};
  spend_on_bytes(buffer.size() + format.size());
  // The added space tells an empty result from one that does not fit.
  const std::size_t size = std::strftime(buffer.data(), buffer.size(), (format + ' ').c_str(), &time);
  if (size == 0) throw Fault("the date format is too long");
  return to_valid_utf8({buffer.data(), size - 1});
}

}  // namespace

Entries make_globals(const std::tm& now, std::deque<Entries>& namespaces) {
  Entries globals;
  const auto define = [&](std::string_view name, std::function<Value(const Arguments&)> call) {
    globals.emplace_back(name, Value::object({.call = std::move(call)}));
  };
  define("range", range);
  define("dict", [](const Arguments& arguments) { return Value::dict(collect(arguments)); });
  define("namespace", [&namespaces](const Arguments& arguments) {
    return Value::name_space(namespaces.emplace_back(collect(arguments)));
  });
  define("raise_exception", [](const Arguments& arguments) -> Value {
    throw Fault("the template refuses its input: {}", to_string(arguments.only("message")));
  });
  define("strftime_now",
         [&now](const Arguments& arguments) { return format_time(now, arguments.only("format").string()); });
  return globals;
}

}  // namespace troupe::jinja
