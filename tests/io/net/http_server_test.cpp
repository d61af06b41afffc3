#include <array>
#include <future>
#include <mutex>

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <netinet/in.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <troupe/io/net/http_server.hpp>

using namespace troupe;

namespace {

/// No socket's buffers hold this much.
constexpr std::size_t large_bytes = std::size_t{64} << 20;

/// This is a server with one client. It answers at once, unless it `streams`.
struct Fixture : HttpServer::Handler {
  Fixture() = default;
  Fixture(const Fixture&) = delete;
  Fixture& operator=(const Fixture&) = delete;
  ~Fixture() override { ::close(client); }

  bool is_authorized(const HttpServer::Request& /*request*/) override { return true; }
  HttpServer::Response refusal(const HttpServer::Request& /*request*/, int status, const std::string& reason) override {
    return {status, reason};
  }
  void receive(HttpServer::Request request) override {
    if (streams) return server->promise_events(request.id);
    server->respond(request.id, {200, body});
  }
  void finished(std::int64_t /*request*/, bool was_delivered) override {
    const bool could_read = can_read(0);
    report.set_value({was_delivered, could_read});
    const std::scoped_lock passed(after_report);
  }

  void send_request(int flags) {
    const sockaddr_in address{AF_INET, htons(server->port()), {htonl(INADDR_LOOPBACK)}};
    REQUIRE(::connect(client, reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0);
    const std::string_view request = "GET / HTTP/1.1\r\nConnection: close\r\n\r\n";
    REQUIRE(::send(client, request.data(), request.size(), flags) == std::ssize(request));
  }

  bool can_read(int milliseconds) const {
    pollfd polled{client, POLLIN, 0};
    return ::poll(&polled, 1, milliseconds) > 0;
  }

  /// Asks for a large response, and returns once the server has begun to send something.
  void request_large(bool as_stream) {
    streams = as_stream;
    body.assign(large_bytes, 'x');
    send_request(0);
    REQUIRE(can_read(60'000));
    if (streams) server->respond(0, {200, body});
  }

  /// Reads until it has `least` bytes, or the connection ends.
  std::string read(std::size_t least) const {
    std::string bytes;
    std::array<char, 4096> part{};
    for (ssize_t count = 0; bytes.size() < least && (count = ::recv(client, part.data(), part.size(), 0)) > 0;)
      bytes.append(part.data(), static_cast<std::size_t>(count));
    return bytes;
  }

  bool streams = false;
  std::string body;
  /// A test holds this to stop the server right after its report.
  std::mutex after_report;
  int client = ::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  std::promise<std::pair<bool, bool>> report;
  std::unique_ptr<HttpServer> server = std::make_unique<HttpServer>(HttpServer::Options{}, *this);
};

}  // namespace

TEST_CASE_METHOD(Fixture, "a handler hears of a delivery before the client can read a short response") {
  body.assign(HttpServer::held_back_bytes / 2, 'x');
  send_request(0);
  const auto [was_delivered, could_read] = report.get_future().get();
  CHECK(was_delivered);
  CHECK_FALSE(could_read);
  CHECK(can_read(60'000));
}

TEST_CASE_METHOD(Fixture, "a response is not delivered to a client that has hung up") {
  // The request is held back until the client hangs up.
  send_request(MSG_MORE);
  REQUIRE(::shutdown(client, SHUT_WR) == 0);
  CHECK_FALSE(report.get_future().get().first);
}

TEST_CASE_METHOD(Fixture, "a large response is not delivered to a client that hangs up in the middle of it") {
  request_large(GENERATE(false, true));
  REQUIRE(read(large_bytes / 64).ends_with('x'));
  // A socket that is connected to no address is reset, as one that is closed with unread bytes is.
  const sockaddr nowhere{AF_UNSPEC};
  REQUIRE(::connect(client, &nowhere, sizeof nowhere) == 0);
  CHECK_FALSE(report.get_future().get().first);
}

TEST_CASE_METHOD(Fixture, "the end of a large response follows the report of its delivery") {
  std::unique_lock stop(after_report);
  request_large(GENERATE(false, true));
  std::string bytes = read(large_bytes - HttpServer::held_back_bytes);
  CHECK(report.get_future().get().first);
  for (std::string part; can_read(100) && !(part = read(1)).empty();) bytes += part;
  CHECK(bytes.size() < large_bytes);

  stop.unlock();
  bytes += read(large_bytes);
  const bool is_whole = bytes.ends_with("\r\n" + body + (streams ? "\r\n0\r\n\r\n" : ""));
  CHECK(is_whole);
}
