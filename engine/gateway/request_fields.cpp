#include <troupe/engine/gateway/request_fields.hpp>
#include <troupe/io/calls/call.hpp>

namespace troupe {

void require_of(const std::string& parameter, bool holds, std::string_view mend) {
  if (!holds) throw Refusal(400, parameter, fmt::format("{} {}", excerpt(parameter), mend));
}

RequestFields::RequestFields(Json object, const std::string& name) : object_(std::move(object)) {
  if (object_.is_null()) object_ = Json::object();
  require_of(name, object_.is_object(), "must be an object");
}

Json RequestFields::take(const std::string& name) {
  const auto member = object_.find(name);
  return member == object_.end() ? Json() : std::exchange(*member, Json());
}

std::optional<std::int64_t> RequestFields::integer(const std::string& name, std::int64_t min, std::int64_t max) {
  const Json value = take(name);
  if (value.is_null()) return std::nullopt;
  require_of(name, value.is_number_integer() && value >= min && value <= max,
             max == INT64_MAX ? fmt::format("must be a whole number from {}", min)
                              : fmt::format("must be a whole number from {} to {}", min, max));
  return value.get<std::int64_t>();
}

std::optional<double> RequestFields::number(const std::string& name, double min, double max) {
  const Json value = take(name);
  if (value.is_null()) return std::nullopt;
  require_of(name, value.is_number() && value >= min && value <= max,
             fmt::format("must be a number from {} to {}", min, max));
  return value.get<double>();
}

bool RequestFields::flag(const std::string& name, bool fallback) {
  const Json value = take(name);
  require_of(name, value.is_null() || value.is_boolean(), "must be true or false");
  return value.is_null() ? fallback : value.get<bool>();
}

void RequestFields::ignore(std::initializer_list<const char*> names) {
  for (const char* name : names) take(name);
}

void RequestFields::allow_only(const Json& neutral_values) {
  for (const auto& [name, neutral] : neutral_values.items()) {
    const Json value = take(name);
    require_of(name, value.is_null() || value == neutral,
               fmt::format("is not supported, except as {}", to_text(neutral)));
  }
}

void RequestFields::finish() const {
  for (const auto& [name, value] : object_.items()) require_of(name, value.is_null(), "is not supported. Leave it out");
}

void read_sampling(RequestFields& fields, const std::string& stop_name, Sampling& sampling) {
  constexpr std::size_t max_stop_bytes = 1024;
  // Logits that are divided by less would overflow, and the likeliest token is all that such a temperature leaves.
  constexpr double lowest_temperature = 1e-4;
  auto& [temperature, top_k, top_p, min_p] = sampling.distribution;
  temperature = fields.number("temperature", 0, 100).value_or(1);
  top_p = fields.number("top_p", 0, 1).value_or(1);
  min_p = fields.number("min_p", 0, 1).value_or(0);
  if (temperature < lowest_temperature) temperature = 0;
  top_k = std::clamp<std::int64_t>(fields.integer("top_k", -1).value_or(0), 0, INT32_MAX);
  if (top_p == 0) std::tie(top_p, top_k) = std::pair(1.0, 1);
  Json stops = fields.take(stop_name);
  if (stops.is_string()) stops = Json::array({stops});
  require_of(stop_name, stops.is_null() || (stops.is_array() && std::ssize(stops) <= Request::max_stops),
             fmt::format("must be a text, or a list of at most {}", Request::max_stops));
  for (const Json& stop : stops) {
    require_of(stop_name, stop.is_string() && stop.get_ref<const std::string&>().size() <= max_stop_bytes,
               fmt::format("must hold texts of at most {} bytes", max_stop_bytes));
    if (!stop.get<std::string>().empty()) sampling.stop.push_back(stop);
  }
}

std::string text_member(const Json& object, const char* key, const std::string& parameter) {
  require_of(parameter, object.contains(key) && object[key].is_string(),
             fmt::format("has an entry without a text as its \"{}\"", key));
  return object[key];
}

std::string text_of_content(const Json& content, const std::string& parameter) {
  if (content.is_string()) return content;
  require_of(parameter, content.is_null() || content.is_array(),
             "has a content that is neither a text nor a list of parts");
  std::string text;
  for (const Json& part : content) {
    const std::string type = text_member(part, "type", parameter);
    require_of(parameter, type == "text",
               fmt::format("has a part of the type {}. Only text is supported", excerpt(type)));
    // vLLM joins them so, and agents are often deployed on it.
    text += (text.empty() ? "" : "\n") + text_member(part, "text", parameter);
  }
  return text;
}

}  // namespace troupe
