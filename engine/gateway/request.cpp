#include <troupe/engine/gateway/dialects.hpp>
#include <troupe/engine/gateway/request.hpp>

namespace troupe {

ApiRoute route_of(std::string_view path) {
  // OpenAI's clients add their paths to a base URL with /v1, and Anthropic's to one without. Either may be given the
  // other's.
  while (path.starts_with("/v1/")) path.remove_prefix(3);
  if (path.ends_with('/')) path.remove_suffix(1);
  for (const auto& [known, route] :
       {std::pair("/models", ApiRoute::models), std::pair("/chat/completions", ApiRoute::chat),
        std::pair("/completions", ApiRoute::completions), std::pair("/inference/v1/generate", ApiRoute::generate),
        std::pair("/messages", ApiRoute::messages), std::pair("/messages/count_tokens", ApiRoute::count_tokens)}) {
    if (path == known) return route;
  }
  return ApiRoute::unknown;
}

Request parse_request(ApiRoute route, std::string_view body) {
  RequestFields fields(parse_json_object(body, "the body"), "the body");
  Request request{route};
  fields.ignore({"model"});
  (is_anthropic(route) ? read_anthropic : read_openai)(fields, request);
  fields.finish();
  return request;
}

HttpServer::Response models_response(const std::string& model, std::int64_t context) {
  const Json card{{"id", model},          {"object", "model"},
                  {"type", "model"},      {"display_name", model},
                  {"created", 0},         {"created_at", "1970-01-01T00:00:00Z"},
                  {"owned_by", "troupe"}, {"max_model_len", context}};
  return {.body = to_text({{"object", "list"},
                           {"data", Json::array({card})},
                           {"has_more", false},
                           {"first_id", model},
                           {"last_id", model}})};
}

HttpServer::Response error_response(ApiRoute route, const Refusal& refusal) {
  const int status = refusal.status;
  const char* type = "invalid_request_error";
  if (status == 401) type = "authentication_error";
  if (status == 404) type = "not_found_error";
  if (status == 413) type = "request_too_large";
  if (status >= 500) type = "api_error";
  Json body{{"error", {{"type", type}, {"message", refusal.what()}}}};
  if (is_anthropic(route)) {
    body["type"] = "error";
  } else {
    const std::string code = status == 401 ? "invalid_api_key" : refusal.code;
    body["error"]["param"] = refusal.parameter.empty() ? Json() : Json(refusal.parameter);
    body["error"]["code"] = code.empty() ? Json() : Json(code);
  }
  return {status, to_text(body)};
}

Refusal too_long(ApiRoute route, std::int64_t tokens, std::int64_t context, std::string_view mend) {
  const std::string reason =
      is_anthropic(route)
          ? fmt::format("prompt is too long: {} tokens > {} maximum", tokens, context - 1)
          : fmt::format(
                "This model's maximum context length is {} tokens. However, your messages resulted in {} tokens",
                context, tokens);
  return {400, route == ApiRoute::completions ? "prompt" : "messages", fmt::format("{}. {}", reason, mend),
          "context_length_exceeded"};
}

}  // namespace troupe
