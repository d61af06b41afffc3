#pragma once

#include <troupe/engine/gateway/request_fields.hpp>
#include <troupe/io/net/http_server.hpp>

/// This file deals with how OpenAI's and Anthropic's clients word their calls, and what they expect back.
namespace troupe {

/// These read all parameters of their routes. The token route counts as OpenAI's.
void read_openai(RequestFields& fields, Request& request);
void read_anthropic(RequestFields& fields, Request& request);

/// Mends a text that goes on from its prompt, since some tokenizers drop a space at the start of what they decode.
std::string with_first_space(const std::string& text, const Trajectory& completion, const Tokenizer& tokenizer);

/// Returns the response. A stream has the finished reply, as the events that its client expects.
HttpServer::Response openai_response(const Request& request, const Reply& reply, const Tokenizer& tokenizer);
HttpServer::Response anthropic_response(const Request& request, const Reply& reply);

/// Returns the list of models, with the members that the clients of both dialects look for.
HttpServer::Response models_response(const std::string& model, std::int64_t context);
HttpServer::Response error_response(ApiRoute route, const Refusal& refusal);
/// Returns a refusal with the words by which clients know that a context is too long. `mend` follows them.
Refusal too_long(ApiRoute route, std::int64_t tokens, std::int64_t context, std::string_view mend);

}  // namespace troupe
