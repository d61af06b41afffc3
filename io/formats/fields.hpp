#pragma once

#include <string>
#include <string_view>

#include <troupe/io/formats/json.hpp>

namespace troupe {

/// The fields of one row, found as people mean them. A name may be in another case, a dotted path reaches into objects
/// and lists, and JSON text on the way counts as what it spells. The row then has those fields in that form too.
class Fields {
 public:
  /// `object` must come from parse_as_written().
  Fields(Json object, std::string where, bool is_padded = false)
      : object_(std::move(object)), where_(std::move(where)), is_padded_(is_padded) {}

  const Json& object() const { return object_; }
  const std::string& where() const { return where_; }
  /// Whether each object has every key that its column has anywhere, with null for those that it lacked, as in Parquet.
  bool is_padded() const { return is_padded_; }

  /// Returns a null pointer if the row has no such field. The pointer lasts until the next search.
  Json* find(std::string_view path) { return find(object_, path); }
  /// Returns the field. Throws InputError, whose message ends in `mend`, if the field is absent or null.
  Json& require(std::string_view path, std::string_view mend);
  /// Replaces a string that spells an object or a list by that. Returns false if `value` is anything else.
  bool unfold(Json& value) const;

 private:
  Json* find(Json& parent, std::string_view path);
  Json* member(Json& parent, std::string_view name) const;

  Json object_;
  std::string where_;
  bool is_padded_;
};

}  // namespace troupe
