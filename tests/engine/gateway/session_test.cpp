#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include "support/caller.hpp"
#include <troupe/engine/gateway/session.hpp>

using namespace troupe;

namespace {

/// Stands in for the server and the sampler of one episode.
struct Fixture {
  std::int64_t begin() {
    episodes.assign({{.samples = 1}});
    episodes.receive(Hosting{0});
    return episodes.start_next().value_or(-1);
  }

  /// Requests with the same text count as tries of one.
  void ask(std::int64_t request, const std::string& text, bool is_retry = false) {
    const Json body = {{"messages", {{{"role", "user"}, {"content", text}}}}};
    session.handle(request, parse_request(route_of("/v1/chat/completions"), to_text(body)), std::stoul(text), is_retry);
  }

  void answer(const std::string& text, Stop stop = Stop::end_token) {
    const std::int32_t token = model.tokenizer.encode(text, false).at(0);
    episodes.receive(Generated{last_call, {{token, test::end_token}, {0, 0}, {0, 0}, {}, text, stop}});
  }

  /// Ends the episode. Returns the number of turns that are trained, and the texts that a reward gets.
  std::string close() {
    std::string texts;
    for (const Json& message : session.ending().messages) texts += ' ' + message.value("content", "");
    session.close({401, "", "ended"});
    return fmt::format("{}:{}", episodes.at(episode).trajectory().turns.size(), texts);
  }

  test::TempDir dir;
  RunConfig config;
  Model model = open_model(test::save_caller(dir / "model"), false);
  Dialogue dialogue{model, "auto", std::chrono::year{2026} / 1 / 1};
  std::int64_t last_call = -1;
  Episodes episodes{1, 0, [this](std::int64_t /*rank*/, const auto& order) {
                      if (const auto* call = std::get_if<Generate>(&order)) last_call = call->call;
                    }};
  std::int64_t episode = begin();
  AwakeClock clock;
  Session::Rules rules{dialogue, config, 100, test::call_token + 1};
  Session session{rules, episodes, episode, clock, [](std::int64_t /*request*/, const HttpServer::Response&) {}};
};

}  // namespace

TEST_CASE_METHOD(Fixture, "a reply is trained and scored only once the server has reported its delivery") {
  ask(0, "1");
  answer("2");
  session.finished(0, true);
  ask(1, "3");
  SECTION("it is delivered") {
    answer("4");
    session.finished(1, true);
    CHECK(close() == "2: 3 4");
  }
  SECTION("the episode ends before the reply") { CHECK(close() == "1: 1 2"); }
  SECTION("the episode ends before the server reports") {
    answer("4");
    CHECK(close() == "1: 1 2");
  }
  SECTION("the server reports a hang-up before the reply") {
    session.finished(1, false);
    answer("4");
    CHECK(close() == "1: 1 2");
  }
  SECTION("the server reports a hang-up after the reply") {
    answer("4");
    session.finished(1, false);
    CHECK(close() == "1: 1 2");
  }
  SECTION("one of two tries is delivered, and the episode ends before the server reports the other") {
    ask(2, "3", /*is_retry=*/true);
    answer("4");
    session.finished(GENERATE(1, 2), true);
    CHECK(close() == "2: 3 4");
  }
}

TEST_CASE_METHOD(Fixture, "a reply that meets a limit cuts its episode off only if it is delivered") {
  const bool was_delivered = GENERATE(false, true);
  ask(0, "1");
  answer("2", Stop::length);
  session.finished(0, was_delivered);
  CHECK(session.ending().stop == (was_delivered ? Stop::length : Stop::agent));
}
