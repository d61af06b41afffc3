#include <caf/actor_system.hpp>
#include <caf/io/middleman.hpp>
#include <caf/io/network/default_multiplexer.hpp>
#include <caf/io/network/stream.hpp>
#include <fcntl.h>

#include <troupe/actors/tls_scribe.hpp>

namespace troupe {
namespace {

namespace network = caf::io::network;

/// CAF's buffered stream, with this class as its policy for moving bytes.
class TlsStream : public network::stream {
 public:
  // CAF closes the descriptor that it gets.
  TlsStream(network::default_multiplexer& loop, std::shared_ptr<WatchedConnection> link)
      : stream(loop, ::fcntl(link->connection.socket(), F_DUPFD_CLOEXEC, 0)), link_(std::move(link)) {}

  void handle_event(network::operation operation) override { handle_event_impl(operation, *this); }

  network::rw_state read_some(std::size_t& count, int /*socket*/, void* out, std::size_t size) {
    const auto moved = link_->connection.read({static_cast<char*>(out), size});
    if (moved > 0U) link_->heard = true;
    return state_of(moved, count);
  }
  network::rw_state write_some(std::size_t& count, int /*socket*/, const void* bytes, std::size_t size) {
    return state_of(link_->connection.write({static_cast<const char*>(bytes), size}), count);
  }
  bool must_read_more(int /*socket*/, std::size_t /*wanted*/) const { return link_->connection.has_buffered(); }
  void hang_up() const { link_->connection.hang_up(); }

 private:
  static network::rw_state state_of(std::optional<std::size_t> moved, std::size_t& count) {
    count = moved.value_or(0);
    return moved ? network::rw_state::success : network::rw_state::failure;
  }

  std::shared_ptr<WatchedConnection> link_;
};

class TlsScribe : public caf::io::scribe {
 public:
  explicit TlsScribe(std::unique_ptr<TlsStream> stream)
      : scribe(caf::io::connection_handle::from_int(stream->fd())), stream_(std::move(stream)) {}

  void configure_read(caf::io::receive_policy::config policy) override {
    stream_->configure_read(policy);
    if (!std::exchange(reading_, true)) add_to_loop();
  }
  void add_to_loop() override { stream_->activate(this); }
  void remove_from_loop() override { stream_->passivate(); }
  std::vector<char>& rd_buf() override { return stream_->rd_buf(); }
  std::vector<char>& wr_buf() override { return stream_->wr_buf(); }
  void flush() override { stream_->flush(this); }
  void ack_writes(bool enable) override { stream_->ack_writes(enable); }
  std::string addr() const override { return ""; }
  std::uint16_t port() const override { return 0; }

  /// Drops what is unsent. CAF would wait for a frozen peer to take it.
  void graceful_shutdown() override {
    stream_->hang_up();
    detach(&stream_->backend(), /*invoke_detach_message=*/false);
  }

 private:
  std::unique_ptr<TlsStream> stream_;
  bool reading_ = false;
};

}  // namespace

caf::io::scribe_ptr make_tls_scribe(caf::actor_system& system, std::shared_ptr<WatchedConnection> link) {
  auto& loop = dynamic_cast<network::default_multiplexer&>(system.middleman().backend());
  return caf::make_counted<TlsScribe>(std::make_unique<TlsStream>(loop, std::move(link)));
}

}  // namespace troupe
