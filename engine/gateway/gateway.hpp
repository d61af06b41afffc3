#pragma once

#include <mutex>
#include <unordered_map>

#include <troupe/engine/config/sections/agent.hpp>
#include <troupe/engine/gateway/session.hpp>
#include <troupe/engine/reward/inbox.hpp>
#include <troupe/io/clock.hpp>

namespace troupe {

/// Serves episodes over HTTP, each to whoever has its key. One thread uses it, and no method blocks.
class Gateway final : HttpServer::Handler {
 public:
  /// Throws InputError if it could not listen as the settings say. It opens no port.
  static void check(const GatewayConfig& settings);

  /// `episodes` must outlive it. `wake` is called, from any thread, when take() has something to do. Throws InputError.
  Gateway(const Session::Rules& rules, Episodes& episodes, std::function<void()> wake);

  /// Returns the gateway's URL. It has no path, and so is the base URL of Anthropic's clients. OpenAI's need /v1 after
  /// it.
  const std::string& url() const { return url_; }
  const std::string& host() const { return host_; }

  /// From now on, requests with this key go to the episode.
  void open(std::int64_t episode, const std::string& key);
  /// The key ends, unless a later episode has it too. Requests that still wait are refused.
  void close(std::int64_t episode);
  const Session& session(std::int64_t episode) const { return *visits_.at(episode).session; }

  /// Handles the requests that have come, and returns any warnings. Call it a few times a second too, for the clock.
  std::vector<std::string> take();

 private:
  struct Visit {
    std::string key;
    std::unique_ptr<Session> session;
  };
  struct Finished {
    std::int64_t request;
    bool was_delivered;
  };

  bool is_authorized(const HttpServer::Request& request) override { return episode_of(request).has_value(); }
  HttpServer::Response refusal(const HttpServer::Request& request, int status, const std::string& reason) override;
  void receive(HttpServer::Request request) override { inbox_.deliver(std::move(request)); }
  void finished(std::int64_t request, bool was_delivered) override { inbox_.deliver(Finished{request, was_delivered}); }

  std::optional<std::int64_t> episode_of(const HttpServer::Request& request);
  /// Handles one request. Throws InputError.
  void handle(const HttpServer::Request& request, std::vector<std::string>& warnings);

  Session::Rules rules_;
  Episodes& episodes_;
  std::map<std::int64_t, Visit> visits_;
  std::map<std::int64_t, std::int64_t> episode_of_request_;
  AwakeClock clock_;
  bool has_seen_tools_ = false;
  /// The server's thread reads the keys too.
  std::mutex mutex_;
  std::unordered_map<std::string, std::int64_t> keys_;
  Inbox<std::variant<HttpServer::Request, Finished>> inbox_;
  std::string host_, url_;
  // It comes last, so that it has ended before any other member does.
  HttpServer server_;
};

}  // namespace troupe
