#pragma once

#include <initializer_list>

#include <troupe/engine/gateway/request.hpp>

namespace troupe {

/// Reads the members of a request, and refuses by name any that is wrong or left over. A null counts as absent.
class RequestFields {
 public:
  RequestFields(Json object, const std::string& name);

  Json take(const std::string& name);
  std::optional<std::int64_t> integer(const std::string& name, std::int64_t min, std::int64_t max = INT64_MAX);
  std::optional<double> number(const std::string& name, double min, double max);
  bool flag(const std::string& name, bool fallback = false);
  /// Accepts these members, which do not change the result.
  void ignore(std::initializer_list<const char*> names);
  /// Troupe lacks these parameters, and so takes each only with the value that asks for nothing.
  void allow_only(const Json& neutral_values);
  /// Refuses any member that has not been taken.
  void finish() const;

 private:
  Json object_;
};

/// Throws a Refusal of that parameter, unless the condition holds.
void require_of(const std::string& parameter, bool holds, std::string_view mend);

/// Reads `temperature`, `top_p`, `top_k`, `min_p`, and the stop strings under their name in this dialect.
void read_sampling(RequestFields& fields, const std::string& stop_name, Sampling& sampling);

/// Returns a content as one text. It may be null, a text, or a list of text parts.
std::string text_of_content(const Json& content, const std::string& parameter);
/// Returns the text that an object has under that key, and refuses anything else.
std::string text_member(const Json& object, const char* key, const std::string& parameter);

}  // namespace troupe
