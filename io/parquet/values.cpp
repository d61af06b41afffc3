#include "values.hpp"

#include <cmath>

#include <arrow/array.h>
#include <arrow/extension_type.h>
#include <arrow/scalar.h>
#include <arrow/util/base64.h>
#include <arrow/util/float16.h>
#include <arrow/util/utf8.h>
#include <nlohmann/json.hpp>

#include <troupe/io/error.hpp>
#include <troupe/io/formats/spelling.hpp>

namespace troupe {
namespace {

/// Appends the value at one index, of an array of any type.
class Writer {
 public:
  Writer(std::string& out, const arrow::Array& array, std::int64_t index) : out_(out), array_(array), index_(index) {}

  void write() {
    using Type = arrow::Type;
    if (array_.IsNull(index_)) return raw("null");
    switch (array_.type_id()) {
      case Type::BOOL:
        return raw(as<arrow::BooleanArray>().Value(index_) ? "true" : "false");
      case Type::INT64:
        return raw(std::to_string(as<arrow::Int64Array>().Value(index_)));
      case Type::INT32:
        return raw(std::to_string(as<arrow::Int32Array>().Value(index_)));
      case Type::DOUBLE:
        return fraction(as<arrow::DoubleArray>().Value(index_));
      case Type::FLOAT:
        return fraction(as<arrow::FloatArray>().Value(index_));
      case Type::HALF_FLOAT:
        return fraction(arrow::util::Float16::FromBits(as<arrow::HalfFloatArray>().Value(index_)).ToFloat());
      case Type::STRING:
        return text(view<arrow::StringArray>());
      case Type::LARGE_STRING:
        return text(view<arrow::LargeStringArray>());
      case Type::STRING_VIEW:
        return text(view<arrow::StringViewArray>());
      case Type::BINARY:
        return bytes(view<arrow::BinaryArray>());
      case Type::LARGE_BINARY:
        return bytes(view<arrow::LargeBinaryArray>());
      case Type::BINARY_VIEW:
        return bytes(view<arrow::BinaryViewArray>());
      case Type::FIXED_SIZE_BINARY:
        return bytes(view<arrow::FixedSizeBinaryArray>());
      case Type::LIST:
        return list(as<arrow::ListArray>());
      case Type::LARGE_LIST:
        return list(as<arrow::LargeListArray>());
      case Type::FIXED_SIZE_LIST:
        return list(as<arrow::FixedSizeListArray>());
      case Type::LIST_VIEW:
        return list(as<arrow::ListViewArray>());
      case Type::LARGE_LIST_VIEW:
        return list(as<arrow::LargeListViewArray>());
      case Type::STRUCT:
        return object(as<arrow::StructArray>());
      case Type::MAP:
        return object(as<arrow::MapArray>());
      case Type::DICTIONARY:
        return entry(as<arrow::DictionaryArray>());
      case Type::EXTENSION:
        return extension(as<arrow::ExtensionArray>());
      default:
        // Decimals keep all their digits, as do the rarer integers. Dates and times become text.
        if (arrow::is_decimal(array_.type_id()) || arrow::is_integer(array_.type_id())) return raw(spelled(array_));
        return text(spelled(array_));
    }
  }

 private:
  template <class Array>
  const Array& as() const {
    return static_cast<const Array&>(array_);
  }

  template <class Array>
  std::string_view view() const {
    return as<Array>().GetView(index_);
  }

  std::string spelled(const arrow::Array& array) const {
    const auto scalar = array.GetScalar(index_);
    if (!scalar.ok()) throw Error("{}", scalar.status().message());
    return (*scalar)->ToString();
  }

  void raw(std::string_view json) { out_ += json; }

  /// Writes the number as Python prints it. JSON has no NaN, which is also how pandas writes a missing number.
  void fraction(auto value) {
    if (!std::isfinite(value)) return raw("null");
    const std::string digits = fmt::format("{}", value);
    raw(digits.find_first_of(".e") == std::string::npos ? digits + ".0" : digits);
  }

  void text(std::string_view value) {
    if (!arrow::util::ValidateUTF8(value)) throw Error("a string is not UTF-8");
    append_quoted(out_, value);
  }

  /// Older writers store text as bytes.
  void bytes(std::string_view value) {
    append_quoted(out_, arrow::util::ValidateUTF8(value) ? std::string(value) : arrow::util::base64_encode(value));
  }

  void list(const auto& lists) {
    const std::int64_t first = lists.value_offset(index_), end = first + lists.value_length(index_);
    out_ += '[';
    for (std::int64_t i = first; i < end; ++i) {
      if (i > first) out_ += ',';
      append_value(out_, *lists.values(), i);
    }
    out_ += ']';
  }

  void object(const arrow::StructArray& structs) {
    out_ += '{';
    for (int i = 0; i < structs.num_fields(); ++i) {
      if (i > 0) out_ += ',';
      text(structs.struct_type()->field(i)->name());
      out_ += ':';
      append_value(out_, *structs.field(i), index_);
    }
    out_ += '}';
  }

  void object(const arrow::MapArray& maps) {
    const std::int64_t first = maps.value_offset(index_), end = first + maps.value_length(index_);
    out_ += '{';
    for (std::int64_t i = first; i < end; ++i) {
      if (i > first) out_ += ',';
      std::string key;
      append_value(key, *maps.keys(), i);
      key.starts_with('"') ? raw(key) : text(key);
      out_ += ':';
      append_value(out_, *maps.items(), i);
    }
    out_ += '}';
  }

  void entry(const arrow::DictionaryArray& entries) {
    append_value(out_, *entries.dictionary(), entries.GetValueIndex(index_));
  }

  void extension(const arrow::ExtensionArray& values) {
    if (values.extension_type()->extension_name() != "arrow.json") return append_value(out_, *values.storage(), index_);
    std::string json = spelled(*values.storage());
    if (!nlohmann::json::accept(json)) return text(json);
    std::ranges::replace(json, '\n', ' ');
    raw(json);
  }

  std::string& out_;
  const arrow::Array& array_;
  std::int64_t index_;
};

}  // namespace

void append_value(std::string& out, const arrow::Array& array, std::int64_t index) {
  Writer(out, array, index).write();
}

}  // namespace troupe
