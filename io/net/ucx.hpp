#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>

struct ucp_context;
struct ucp_worker;
struct ucp_ep;
struct ucp_mem;
struct ucp_rkey;

/// One-sided reads of another worker's memory, through UCX.
namespace troupe::ucx {

/// The transports of a process. Unless UCX_NET_DEVICES says otherwise, the only network device is loopback.
class Context {
 public:
  Context();
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  ~Context();

  ucp_context* handle() const { return handle_; }

 private:
  ucp_context* handle_ = nullptr;
};

/// Memory that other workers may read while this object lives. Any thread may make or destroy one.
class Region {
 public:
  Region(std::shared_ptr<Context> context, std::span<std::byte> memory);
  Region(const Region&) = delete;
  Region& operator=(const Region&) = delete;
  ~Region();

  /// What a reader needs beside the address.
  const std::string& key() const { return key_; }

 private:
  std::shared_ptr<Context> context_;
  ucp_mem* handle_ = nullptr;
  std::string key_;
};

/// Belongs to one thread at a time, with its endpoints.
class Worker {
 public:
  explicit Worker(std::shared_ptr<Context> context);
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  ~Worker();

  const std::string& address() const { return address_; }
  /// Does the work that is due, which includes serving readers over TCP. If there is none, sleeps until there is, for
  /// at most `seconds`.
  void progress(double seconds);

 private:
  friend class Endpoint;

  std::shared_ptr<Context> context_;
  ucp_worker* handle_ = nullptr;
  int events_ = -1;
  std::string address_;
};

/// A link to the worker at `address`, which errors call `peer`.
class Endpoint {
 public:
  Endpoint(Worker& worker, const std::string& address, std::string peer);
  Endpoint(const Endpoint&) = delete;
  Endpoint& operator=(const Endpoint&) = delete;
  ~Endpoint();

  /// Fills `out` from the region with this `key`. Throws if the peer fails or takes over `seconds`; the link is
  /// closed then, and nothing more is written to `out`.
  void read(const std::string& key, std::uint64_t address, std::span<std::byte> out, double seconds);

 private:
  /// The UCX status of `request` once it has ended, or after `seconds`.
  int finish(void* request, double seconds);
  void close();

  Worker& worker_;
  std::string peer_;
  bool remote_;
  ucp_ep* handle_ = nullptr;
  std::map<std::string, ucp_rkey*> keys_;
};

/// Gives SIGHUP back: UCX takes it before main() to turn on its debug log.
void release_hangup_signal();

}  // namespace troupe::ucx
