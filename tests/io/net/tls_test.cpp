#include <atomic>
#include <future>
#include <vector>

#include <arpa/inet.h>
#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <unistd.h>

#include <troupe/io/error.hpp>
#include <troupe/io/net/tls.hpp>

using namespace troupe;
using Catch::Matchers::ContainsSubstring;

namespace {

struct Fixture {
  tls::Connection connect(const std::string& with) const {
    return tls::connect("127.0.0.1", listener.port(), with, 60);
  }

  Descriptor plain_socket() const {
    Descriptor socket(::socket(AF_INET, SOCK_STREAM, 0));
    const sockaddr_in address{AF_INET, htons(listener.port()), {htonl(INADDR_LOOPBACK)}};
    REQUIRE(::connect(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0);
    return socket;
  }

  std::string secret = tls::make_secret();
  std::atomic<int> admitted = 0;
  std::promise<tls::Connection> first;
  tls::Listener listener{"127.0.0.1", secret, [this](tls::Connection connection) {
                           if (admitted++ == 0) first.set_value(std::move(connection));
                         }};
};

}  // namespace

TEST_CASE_METHOD(Fixture, "only a caller with the secret gets in, and strangers do not keep it out") {
  CHECK(secret != tls::make_secret());
  CHECK_THROWS_WITH(connect(tls::make_secret()), ContainsSubstring("does not share this secret"));
  CHECK_THROWS_AS(connect(""), PeerError);
  std::vector<Descriptor> strangers(20);
  for (Descriptor& stranger : strangers) stranger = plain_socket();
  const std::string_view request = "GET / HTTP/1.0\r\n\r\n";
  REQUIRE(::write(strangers[0].get(), request.data(), request.size()) > 0);

  const tls::Connection client = connect(secret);
  first.get_future().get();
  CHECK(admitted == 1);
}

TEST_CASE_METHOD(Fixture, "bytes arrive whole, and the end of one connection leaves the next alone") {
  std::optional client = connect(secret);
  tls::Connection server = first.get_future().get();
  std::string sent(3000000, ' '), got(sent.size(), ' ');
  for (std::size_t i = 0; i < sent.size(); ++i) sent[i] = static_cast<char>(i % 251);
  for (std::size_t written = 0, read = 0; read < got.size();) {
    written += client->write(std::span(sent).subspan(written)).value_or(0);
    const auto count = server.read(std::span(got).subspan(read));
    REQUIRE(count.has_value());
    read += count.value_or(0);
  }
  CHECK((got == sent));

  Fixture other;
  const tls::Connection other_client = other.connect(other.secret);
  tls::Connection other_server = other.first.get_future().get();
  client.reset();
  while (server.read(got)) {
  }
  CHECK(other_server.read(got) == 0);
}
