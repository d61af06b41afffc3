#include <future>

#include <catch2/catch_test_macros.hpp>
#include <netinet/in.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <troupe/io/net/http_server.hpp>

using namespace troupe;

namespace {

/// A server that answers at once, with one client.
struct Fixture : HttpServer::Handler {
  Fixture() = default;
  Fixture(const Fixture&) = delete;
  Fixture& operator=(const Fixture&) = delete;
  ~Fixture() override { ::close(client); }

  bool is_authorized(const HttpServer::Request& /*request*/) override { return true; }
  HttpServer::Response refusal(const HttpServer::Request& /*request*/, int status, const std::string& reason) override {
    return {status, reason};
  }
  void receive(HttpServer::Request request) override { server->respond(request.id, {}); }
  void finished(std::int64_t /*request*/, bool was_delivered) override {
    const bool could_read = can_read(0);
    report.set_value({was_delivered, could_read});
  }

  void send_request(int flags) {
    const sockaddr_in address{AF_INET, htons(server->port()), {htonl(INADDR_LOOPBACK)}};
    REQUIRE(::connect(client, reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0);
    const std::string_view request = "GET / HTTP/1.1\r\n\r\n";
    REQUIRE(::send(client, request.data(), request.size(), flags) == std::ssize(request));
  }

  bool can_read(int milliseconds) const {
    pollfd polled{client, POLLIN, 0};
    return ::poll(&polled, 1, milliseconds) > 0;
  }

  int client = ::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  std::promise<std::pair<bool, bool>> report;
  std::unique_ptr<HttpServer> server = std::make_unique<HttpServer>(HttpServer::Options{}, *this);
};

}  // namespace

TEST_CASE_METHOD(Fixture, "a handler hears of a delivery before the client can read the response") {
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
