#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include <troupe/io/memory.hpp>
#include <troupe/io/net/ucx_gate.hpp>

struct ucp_context;
struct ucp_worker;
struct ucp_ep;
struct ucp_mem;
struct ucp_rkey;

/// These classes make one-sided reads of another process's memory, through UCX.
namespace troupe::ucx {

/// The transports of a process: shared memory, and the network `devices`, listed as in UCX_NET_DEVICES.
class Context {
 public:
  /// Over TCP the context talks only to processes with the same `secret`. Without a secret, it talks only to this
  /// process.
  explicit Context(std::string devices = "lo", const std::string& secret = "");
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  ~Context();

  ucp_context* handle() const { return handle_; }
  const std::string& devices() const { return devices_; }
  /// Returns UCX's names for the transports, such as "sysv/memory" or "tcp/eth0".
  std::vector<std::string> transports() const;
  /// Whether this UCX was built for such memory, has found its driver, and UCX_TLS allows it.
  bool moves(MemoryType type) const;

 private:
  friend class Worker;
  friend class Endpoint;

  Admission admission_;
  std::string devices_;
  /// Only the reads over TCP need tags. With tags, UCX takes no transport that cannot wake a sleeping thread.
  bool has_tags_ = false;
  bool has_tcp_ = false, can_wake_ = true;
  ucp_context* handle_ = nullptr;
};

/// Registered memory. Any thread may make or destroy one.
class Region {
 public:
  enum class Kind : std::uint8_t {
    /// The memory lies on huge pages, and serves this process and its network devices.
    own,
    /// Other processes on this host can map the memory, and then read it without any help from this one.
    shared,
  };

  Region(std::shared_ptr<Context> context, std::size_t size, Kind kind);
  /// Registers the memory that it is given, and keeps that alive.
  Region(std::shared_ptr<Context> context, std::shared_ptr<std::byte> memory, std::size_t size, MemoryType type);
  Region(const Region&) = delete;
  Region& operator=(const Region&) = delete;
  ~Region();

  std::span<std::byte> bytes() const { return bytes_; }
  /// Returns the key that a reader needs beside the address.
  const std::string& key() const { return key_; }

 private:
  friend class Endpoint;

  /// Registers `memory` with UCX. If it is null, UCX allocates the memory.
  void map(std::shared_ptr<Context> context, std::shared_ptr<std::byte> memory, std::size_t size);

  MemoryType type_ = MemoryType::host;
  std::span<std::byte> bytes_;
  /// The handle keeps the memory alive, which a send over TCP may need for longer than the region lives.
  std::shared_ptr<ucp_mem> handle_;
  std::string key_;
};

/// A UCX worker. It belongs to one thread at a time, with its endpoints.
class Worker {
 public:
  explicit Worker(std::shared_ptr<Context> context);
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  ~Worker();

  const std::string& address() const { return address_; }
  /// Does the work that is due. If there is none, sleeps until there is, for at most `seconds`.
  void progress(double seconds);
  /// Ends the sleep of progress(), from any thread.
  void wake();

 private:
  friend class Endpoint;
  friend struct SendRequest;

  std::shared_ptr<Context> context_;
  /// This keeps alive the memory that each request sends.
  std::map<void*, std::shared_ptr<ucp_mem>> sends_;
  ucp_worker* handle_ = nullptr;
  int events_ = -1;
  std::uint64_t next_tag_ = 0;
  std::string address_;
};

/// The UCX worker that other processes connect to. Its thread answers their reads on transports that have no one-sided
/// ones, such as TCP, and otherwise sleeps.
class Server {
 public:
  explicit Server(std::shared_ptr<Context> context);

  const std::string& address() const { return worker_.address(); }

 private:
  Worker worker_;
  std::jthread thread_;
};

/// A link to the UCX worker at `address`. Failures throw PeerError, with the name `peer`; the link is of no use after
/// one.
class Endpoint {
 public:
  Endpoint(Worker& worker, const std::string& address, std::string peer);
  Endpoint(const Endpoint&) = delete;
  Endpoint& operator=(const Endpoint&) = delete;
  /// Nothing more is written to the memory of reads that are still open.
  ~Endpoint();

  /// Returns UCX's names for the link's transports, such as "sysv/memory, posix/memory" or "tcp/eth0".
  std::string transports() const;
  bool is_over_tcp() const { return over_tcp_; }

  /// Returns the peer's memory itself if the region with this `key` can be mapped here, and otherwise null.
  const std::byte* map(const std::string& key, std::uint64_t address);
  /// Starts to fill `out`, a part of `region`, from the peer's memory of this `type`.
  void start_read(const std::string& key, std::uint64_t address, MemoryType type, const Region& region,
                  std::span<std::byte> out);
  /// Whether the oldest open read has ended, after a wait of at most `seconds`.
  bool finish_read(double seconds);

  /// Drops the keys that were not used since the last call. A key keeps its region mapped after the peer has freed it.
  void forget_unused_keys();
  void forget_keys();

 private:
  struct Key {
    ucp_rkey* handle;
    bool used;
  };

  ucp_rkey* unpack(const std::string& key);
  /// Returns the UCX status of `request` once it has ended, or after `seconds`.
  int wait_for(void* request, double seconds);

  Worker& worker_;
  std::string peer_;
  ucp_ep* handle_ = nullptr;
  /// This is a UCX status.
  int failure_ = 0;
  bool over_tcp_ = false;
  std::map<std::string, Key> keys_;
  std::deque<void*> reads_;
};

std::string version();

/// Gives SIGHUP back: UCX takes it before main() to turn on its debug log.
void release_hangup_signal();

}  // namespace troupe::ucx
