#pragma once

#include <optional>

#include <troupe/engine/tools/dialogue.hpp>
#include <troupe/engine/trajectory/generation.hpp>
#include <troupe/io/error.hpp>

namespace troupe {

enum class ApiRoute : std::uint8_t { unknown, models, chat, completions, generate, messages, count_tokens };

/// One call to the gateway, in whichever dialect it came.
struct Request {
  /// It counts the choices of all prompts.
  static constexpr std::int64_t max_choices = 128, max_alternatives = 20, max_stops = 64;

  ApiRoute route = ApiRoute::unknown;
  /// A call has either a chat or these prompts, each of which is a text or a list of ids.
  Chat chat;
  std::vector<Json> prompts;
  std::int64_t choices = 1;
  /// Its `max_tokens` is 0 unless the client has set a limit.
  Sampling sampling;
  std::optional<std::int64_t> seed;
  /// The client gets this many of the calls that the model writes.
  std::size_t max_calls = SIZE_MAX;
  bool add_special_tokens = true, keeps_special_tokens = false;
  bool stream = false, streams_usage = false, logprobs = false, return_token_ids = false, tokens_as_ids = false;
};

/// What a call has yielded.
struct Reply {
  struct Choice {
    std::vector<std::int32_t> prompt;
    Generated generated;
    /// For a chat it is the assistant's message, with its calls' arguments as objects.
    Json message;
  };

  std::string id, model;
  /// The choices of one prompt follow each other.
  std::vector<Choice> choices;
};

/// A request that gets a status other than 200. Any other InputError stands for a 400.
class Refusal : public InputError {
 public:
  Refusal(int own_status, std::string own_parameter, const std::string& reason, std::string own_code = "")
      : InputError("{}", reason), status(own_status), parameter(std::move(own_parameter)), code(std::move(own_code)) {}

  int status;
  std::string parameter, code;
};

ApiRoute route_of(std::string_view path);
inline bool is_anthropic(ApiRoute route) { return route == ApiRoute::messages || route == ApiRoute::count_tokens; }
/// Throws InputError for a body that is not valid, or that has a parameter which Troupe does not know or support.
Request parse_request(ApiRoute route, std::string_view body);

}  // namespace troupe
