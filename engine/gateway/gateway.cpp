#include <troupe/engine/config/run_config.hpp>
#include <troupe/engine/gateway/dialects.hpp>
#include <troupe/engine/gateway/gateway.hpp>
#include <troupe/engine/gateway/keys.hpp>
#include <troupe/io/hash.hpp>
#include <troupe/io/host.hpp>

namespace troupe {
namespace {

HttpServer::Options options_of(const GatewayConfig& settings) {
  return {settings.host == "localhost" ? "127.0.0.1" : settings.host, static_cast<std::uint16_t>(settings.port),
          settings.certificate, settings.private_key, settings.max_connections};
}

std::string public_host_of(const GatewayConfig& settings) {
  if (!settings.public_host.empty()) return settings.public_host;
  return settings.host == "0.0.0.0" || settings.host == "::" ? host_name() : settings.host;
}

Refusal ended() { return {401, "", "the episode of this API key has ended"}; }

/// The clients of OpenAI and Anthropic count their tries in the first header.
bool is_retry(const HttpServer::Request& request) {
  const std::string tries = request.header("x-stainless-retry-count");
  return (!tries.empty() && tries != "0") || !request.header("idempotency-key").empty();
}

}  // namespace

void Gateway::check(const GatewayConfig& settings) { HttpServer::check(options_of(settings)); }

Gateway::Gateway(const Session::Rules& rules, Episodes& episodes, std::function<void()> wake)
    : rules_(rules),
      episodes_(episodes),
      inbox_(std::move(wake)),
      host_(public_host_of(rules.config.gateway)),
      server_(options_of(rules.config.gateway), *this) {
  url_ = fmt::format("http{}://{}:{}", rules.config.gateway.certificate.empty() ? "" : "s",
                     host_.find(':') == std::string::npos ? host_ : '[' + host_ + ']', server_.port());
}

void Gateway::open(std::int64_t episode, const std::string& key) {
  visits_[episode] = {key, std::make_unique<Session>(rules_, episodes_, episode, clock_,
                                                     std::bind_front(&HttpServer::respond, &server_))};
  const std::scoped_lock lock(mutex_);
  keys_[key] = episode;
}

void Gateway::close(std::int64_t episode) {
  const Visit visit = std::move(visits_.extract(episode).mapped());
  visit.session->close(ended());
  const std::scoped_lock lock(mutex_);
  if (const auto key = keys_.find(visit.key); key != keys_.end() && key->second == episode) keys_.erase(key);
}

std::optional<std::int64_t> Gateway::episode_of(const HttpServer::Request& request) {
  const std::string authorization = request.header("authorization");
  const std::scoped_lock lock(mutex_);
  for (const std::string& key : {authorization.substr(authorization.rfind(' ') + 1), request.header("x-api-key")}) {
    if (const auto found = keys_.find(key); found != keys_.end()) return found->second;
  }
  return std::nullopt;
}

HttpServer::Response Gateway::refusal(const HttpServer::Request& request, int status, const std::string& reason) {
  return error_response(route_of(request.path), {status, "", reason});
}

void Gateway::handle(const HttpServer::Request& request, std::vector<std::string>& warnings) {
  const std::optional<std::int64_t> episode = episode_of(request);
  if (!episode) throw ended();
  const ApiRoute route = route_of(request.path);
  if (route == ApiRoute::unknown) {
    throw Refusal(
        404, "",
        "there is no such route. There are /v1/chat/completions, /v1/completions, /v1/messages, /v1/models and "
        "/inference/v1/generate");
  }
  const char* method = route == ApiRoute::models ? "GET" : "POST";
  if (request.method != method) throw Refusal(405, "", fmt::format("this route takes {}", method));
  if (route == ApiRoute::models)
    return server_.respond(request.id, models_response(rules_.config.model.path, rules_.context));

  // An agent that shows the model its environment would otherwise put its key into the logs and the training data.
  Request parsed = parse_request(route, without_keys(request.body));
  Session& session = *visits_.at(*episode).session;
  if (route == ApiRoute::count_tokens)
    return server_.respond(request.id, {.body = to_text({{"input_tokens", session.count_tokens(parsed.chat)}})});
  if (!parsed.chat.tools.is_null() && !std::exchange(has_seen_tools_, true) &&
      !rules_.dialogue.shows(parsed.chat.tools)) {
    warnings.emplace_back(
        "a request has tools, which the chat template does not show. Unless its messages describe them, set "
        "model.chat_template to one that does");
  }
  const std::uint64_t identity = text_checksum(request.path + request.header("idempotency-key") + request.body);
  const bool streams = parsed.stream;
  session.handle(request.id, std::move(parsed), identity, is_retry(request));
  if (streams) server_.promise_events(request.id);
  episode_of_request_[request.id] = *episode;
}

std::vector<std::string> Gateway::take() {
  clock_.seconds();

  std::vector<std::string> warnings;
  for (const auto& delivery : inbox_.take().deliveries) {
    if (const auto* finished = std::get_if<Finished>(&delivery)) {
      const auto episode = episode_of_request_.extract(finished->request);
      if (const auto visit = episode ? visits_.find(episode.mapped()) : visits_.end(); visit != visits_.end())
        visit->second.session->finished(finished->request, finished->was_delivered);
      continue;
    }
    const auto& request = std::get<HttpServer::Request>(delivery);
    try {
      handle(request, warnings);
    } catch (const Refusal& error) {
      server_.respond(request.id, error_response(route_of(request.path), error));
    } catch (const InputError& error) {
      server_.respond(request.id, refusal(request, 400, error.what()));
    } catch (const std::exception& error) {
      server_.respond(request.id, refusal(request, 500, error.what()));
    }
  }
  return warnings;
}

}  // namespace troupe
