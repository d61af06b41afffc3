#pragma once

#include <bit>
#include <string>
#include <vector>

#include <troupe/io/error.hpp>
#include <troupe/io/formats/json.hpp>
#include <troupe/io/limits.hpp>

namespace troupe {

template <class Value>
using LibraryBuilder =
    nlohmann::detail::json_sax_dom_parser<Value, nlohmann::detail::iterator_input_adapter<const char*>>;

/// The library's handler that makes a value of a parser's events, with Troupe's limits. Past one it throws InputError.
template <class Value>
class BoundedJson : public LibraryBuilder<Value> {
 public:
  using Base = LibraryBuilder<Value>;

  /// Error messages start with `where`.
  BoundedJson(Value& result, std::string where) : Base(result), where_(std::move(where)) {}

  bool null() { return count() && Base::null(); }
  bool boolean(bool value) { return count() && Base::boolean(value); }
  bool number_integer(std::int64_t value) { return count() && Base::number_integer(value); }
  bool number_unsigned(std::uint64_t value) { return count() && Base::number_unsigned(value); }
  bool number_float(double value, const std::string& text) { return count() && Base::number_float(value, text); }
  bool string(std::string& value) { return count() && Base::string(value); }
  bool binary(Value::binary_t& value) { return count() && Base::binary(value); }
  bool start_object(std::size_t size) { return open() && Base::start_object(size); }
  bool start_array(std::size_t size) { return open() && Base::start_array(size); }
  bool end_object() { return close() && Base::end_object(); }
  bool end_array() { return close() && Base::end_array(); }

  bool key(std::string& name) {
    // An object that keeps its order compares each key with all before it, and copies its members whenever it doubles.
    Level& level = open_.back();
    steps_ += level.keys + (std::has_single_bit(level.keys) ? 16 * (values_ - level.values_before) : 0);
    ++level.keys;
    if (std::is_same_v<Value, Json> && steps_ > max_json_key_steps) {
      throw InputError("{}: its objects have too many keys. One may have about 40,000", where_);
    }
    return Base::key(name);
  }

  std::size_t depth() const { return open_.size(); }

 private:
  struct Level {
    std::size_t values_before, keys = 0;
  };

  bool count() {
    if (++values_ > max_json_values) throw InputError("{}: over {} values. Check the file", where_, max_json_values);
    return true;
  }

  bool open() {
    if (depth() == max_json_depth) throw InputError("{}: nested over {} levels deep", where_, max_json_depth);
    open_.push_back({values_});
    return count();
  }

  bool close() {
    open_.pop_back();
    return true;
  }

  std::string where_;
  std::vector<Level> open_;
  std::size_t values_ = 0, steps_ = 0;
};

}  // namespace troupe
