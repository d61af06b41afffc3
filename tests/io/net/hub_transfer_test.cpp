#include <algorithm>
#include <vector>

#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_exception.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "io/net/fake_hub.hpp"
#include <troupe/io/net/http.hpp>

using namespace troupe;
using namespace std::chrono_literals;
using Catch::Matchers::ContainsSubstring;
using Catch::Matchers::MessageMatches;
using test::FakeHub;
using test::Reply;
using test::Request;

namespace {

using Ranges = std::vector<std::string>;

const char* const weights = "model.safetensors";

Ranges ranges_asked(test::HttpServer& server) {
  Ranges ranges;
  for (const Request& request : server.take_requests()) ranges.push_back(request.range);
  return ranges;
}

}  // namespace

TEST_CASE("an origin is a URL's scheme, host and port") {
  CHECK(origin_of("HTTPS://user:secret@Hub.Example:443/a?signature=1") == "https://hub.example");
  CHECK(origin_of("http://hub.example:443") == "http://hub.example:443");
  CHECK(origin_of("https://hub.example@other.example/") == "https://other.example");
  CHECK(origin_of("ftp://hub.example").empty());
  CHECK(origin_of("hub.example").empty());
}

TEST_CASE_METHOD(FakeHub, "a download that keeps dropping resumes as long as it advances") {
  storage_fault = [](const Request&, Reply& reply) { reply.cut_at = 22'000; };
  CHECK(holds(fetch(), weights));
  CHECK(ranges_asked(storage) == Ranges{"", "bytes=22000-", "bytes=44000-", "bytes=66000-", "bytes=88000-"});
}

TEST_CASE_METHOD(FakeHub, "a server that ignores the range still gives the right file") {
  storage_fault = [&](const Request& request, Reply& reply) {
    reply = {.body = files.at(weights), .cut_at = request.range.empty() ? 30'000 : std::string::npos};
  };
  CHECK(holds(fetch(), weights));
  CHECK(ranges_asked(storage) == Ranges{"", "bytes=30000-"});
}

TEST_CASE_METHOD(FakeHub, "a silent server is given up on and asked again") {
  options.stall_timeout = 500ms;
  storage_fault = [](const Request& request, Reply& reply) {
    reply.stall = request.range.empty();
    if (reply.stall) reply.cut_at = 10;
  };
  CHECK(holds(fetch(), weights));
  CHECK(ranges_asked(storage) == Ranges{"", "bytes=10-"});
}

TEST_CASE_METHOD(FakeHub, "a later fetch goes on from a partial file") {
  const auto [size, ranges] =
      GENERATE(table<std::size_t, Ranges>({{1234, {"bytes=1234-"}}, {100'000, {}}, {100'001, {""}}}));
  fs::create_directories(folder() / "blobs");
  write_file(folder() / "blobs" / (etag(weights) + ".incomplete"), test::numbered_bytes(size));
  CHECK(holds(fetch(), weights));
  CHECK(ranges_asked(storage) == ranges);
}

TEST_CASE_METHOD(FakeHub, "the progress callback can end a download, which is then resumed") {
  struct Interrupted : std::exception {};
  storage_fault = [](const Request&, Reply& reply) { reply.cut_at = 60'000; };
  CHECK_THROWS_AS(fetch([](std::string_view, std::size_t done, std::size_t) {
                    if (done == 60'000) throw Interrupted();
                  }),
                  Interrupted);
  CHECK_FALSE(fs::exists(folder() / "snapshots" / commit / weights));
  CHECK(holds(fetch(), weights));
  CHECK(ranges_asked(storage) == Ranges{"", "bytes=60000-"});
}

TEST_CASE_METHOD(FakeHub, "passing errors are retried, and their pages stay out of the file") {
  const int status = GENERATE(0, 429, 500, 503);
  hub_fault = storage_fault = [status, count = 0](const Request&, Reply& reply) mutable {
    if (++count <= 2) reply = {status, {}, "an error page"};
  };
  CHECK(holds(fetch(), weights));
}

TEST_CASE_METHOD(FakeHub, "pauses double, and are as long as the server asks") {
  options.retry_delay = 40ms;
  const std::string asked = GENERATE("0", "1");
  storage_fault = [&, count = 0](const Request&, Reply& reply) mutable {
    if (++count <= 2) reply = {429, {{"Retry-After", count == 1 ? asked : "0"}}};
  };
  const auto start = std::chrono::steady_clock::now();
  fetch();
  CHECK(std::chrono::steady_clock::now() - start >= (asked == "0" ? 40ms : 1000ms) + 80ms);
}

TEST_CASE_METHOD(FakeHub, "a rate limit is waited out until its window ends") {
  hub_fault = [ends = std::chrono::steady_clock::now() + 1s](const Request&, Reply& reply) {
    if (std::chrono::steady_clock::now() < ends) reply = {429, {{"RateLimit", R"("resolvers";r=0;t=1)"}}};
  };
  CHECK(holds(fetch(), weights));
}

TEST_CASE_METHOD(FakeHub, "an expired token keeps no public model away, and is named for a private one") {
  options.token = "hf_old";
  hub_fault = [](const Request& request, Reply& reply) {
    if (!request.authorization.empty()) reply = {401, {{"X-Error-Message", "User Access Token is expired"}}};
  };
  CHECK(holds(fetch(), weights));
  CHECK_THROWS_WITH(fetch_model("org/private", options), ContainsSubstring("it says: User Access Token is expired"));
}

TEST_CASE_METHOD(FakeHub, "a revision is fetched and cached beside main") {
  const std::string first = commit;
  CHECK(fetch_model("org/tiny", options, {}, first).filename() == first);
  CHECK(cached_commit("org/tiny", options, "").empty());
  commit = std::string(40, 'b');
  CHECK(fetch_model("org/tiny", options, {}, "refs/pr/1").filename() == commit);
  CHECK(read_file(folder() / "refs/refs/pr/1") == commit);
  CHECK_THROWS_WITH(fetch_model("org/tiny", options, {}, "v9"), ContainsSubstring("no branch, tag or commit"));
  CHECK_THROWS_WITH(fetch_model("org/tiny", options, {}, "../x"), ContainsSubstring("is no revision"));
  options.offline = true;
  CHECK(fetch_model("org/tiny", options, {}, first).filename() == first);
}

TEST_CASE_METHOD(FakeHub, "a hub that keeps failing cannot be reached") {
  const int status = GENERATE(0, 500);
  hub_fault = [status](const Request&, Reply& reply) { reply = {status}; };
  CHECK_THROWS_MATCHES(fetch(), NetworkError, MessageMatches(ContainsSubstring("cannot reach " + hub.url())));
  CHECK(hub.take_requests().size() == 3);
}

TEST_CASE_METHOD(FakeHub, "a file of the wrong size or range never enters the snapshot") {
  SECTION("short") {
    storage_fault = [](const Request&, Reply& reply) { reply = {.body = "0 1"}; };
    CHECK_THROWS_WITH(fetch(), ContainsSubstring("got 3 of 100000 bytes"));
  }
  SECTION("long") {
    storage_fault = [](const Request&, Reply& reply) { reply.body += "more"; };
    CHECK_THROWS_WITH(fetch(), ContainsSubstring("more than the 100000 bytes"));
  }
  SECTION("with a gap") {
    storage_fault = [](const Request&, Reply& reply) { reply = {206, {{"Content-Range", "bytes 7-9/100000"}}, "abc"}; };
    CHECK_THROWS_WITH(fetch(), ContainsSubstring("asked for byte 0 and got byte 7"));
  }
  CHECK_FALSE(fs::exists(folder() / "blobs" / etag(weights)));
  CHECK_FALSE(fs::exists(folder() / "refs/main"));
}

TEST_CASE_METHOD(FakeHub, "files of two commits are never mixed") {
  hub_fault = [](const Request& request, Reply& reply) {
    if (request.path.ends_with(weights)) reply.headers["X-Repo-Commit"] = std::string(40, 'b');
  };
  CHECK_THROWS_WITH(fetch(), ContainsSubstring("another commit"));
}

TEST_CASE_METHOD(FakeHub, "a renamed model is followed, but a circle is not") {
  hub_fault = [](const Request& request, Reply& reply) {
    if (request.path.starts_with("/tiny/")) reply = {307, {{"Location", "/org" + request.path}}};
    if (request.path.starts_with("/circle/")) reply = {307, {{"Location", request.path}}};
  };
  CHECK(holds(fetch_model("tiny", options), weights));
  CHECK_THROWS_WITH(fetch_model("circle", options), ContainsSubstring("redirects"));
}

TEST_CASE_METHOD(FakeHub, "a redirect cannot point at a local file") {
  write_file(dir / "local", files.at(weights));
  hub_fault = [&](const Request& request, Reply& reply) {
    if (request.path.ends_with(weights)) reply.headers["Location"] = "file://" + (dir / "local").string();
  };
  CHECK_THROWS_AS(fetch(), NetworkError);
}

TEST_CASE_METHOD(FakeHub, "a mirror may serve files itself and answer a plain 404") {
  options.endpoint += '/';
  hub_fault = [&](const Request& request, Reply& reply) {
    const std::string file = fs::path(request.path).filename();
    if (!files.contains(file)) {
      reply = {404};
      return;
    }
    reply = content(request, file);
    reply.headers.insert({{"etag", "W/\"" + etag(file) + '"'}, {"x-repo-commit", commit}});
  };
  CHECK(fs::read_symlink(fetch() / weights).filename() == etag(weights));
  CHECK(fs::exists(folder() / ".no_exist" / commit / "generation_config.json"));
}

TEST_CASE_METHOD(FakeHub, "the token goes to the hub alone, and into no message") {
  hub_fault = [](const Request& request, Reply& reply) {
    if (request.authorization != "Bearer right-secret") reply = {401, {{"X-Error-Message", request.authorization}}};
  };
  for (const char* token : {"", "wrong-secret", "two-line\r\nsecret"}) {
    options.token = token;
    CHECK_THROWS_MATCHES(fetch(), InputError,
                         MessageMatches(ContainsSubstring("HF_TOKEN") && !ContainsSubstring("secret")));
  }
  options.token = "right-secret";
  CHECK(holds(fetch(), weights));
  const std::vector<Request> requests = storage.take_requests();
  REQUIRE(requests.size() == 1);
  CHECK(requests[0].authorization.empty());
}

TEST_CASE_METHOD(FakeHub, "an endpoint without a scheme is bad input") {
  options.endpoint.erase(0, std::string_view("http://").size());
  CHECK_THROWS_MATCHES(fetch(), InputError, MessageMatches(ContainsSubstring("HF_ENDPOINT")));
}
