#pragma once

#include <functional>
#include <map>
#include <set>
#include <variant>

#include <troupe/engine/weights/routes.hpp>

namespace troupe {

/// This tells the tracker that a new version lies in the staging of a source.
struct Announce {
  Manifest manifest;
  Peer source;
  /// These say which of the version's sources this is.
  std::uint64_t index = 0, count = 1;

  TROUPE_WIRE(manifest, source, index, count)
};

/// The answer to a Seek.
struct Route {
  Manifest manifest;
  std::vector<std::string> holders;
  bool is_source = false;
  /// This names one of the holders that has ended, if any has.
  std::string lost;

  TROUPE_WIRE(manifest, holders, is_source, lost)
};

/// This tells the tracker that a receiver has all of a version.
struct Whole {
  std::string receiver;
  Channel channel = Channel::sampler;
  std::int64_t version = 0;

  TROUPE_WIRE(receiver, channel, version)
};

/// This tells all who hold a version that nobody will ask for it any more.
struct Withdraw {
  Channel channel = Channel::sampler;
  std::int64_t version = 0;

  TROUPE_WIRE(channel, version)
};

/// That engine has ended. CAF tells only process 0 when a process is lost, so the tracker passes it on.
struct Gone {
  std::string peer;

  TROUPE_WIRE(peer)
};

/// Knows the checkpoint engines of a job and what they hold, on all channels. No two engines ever have one name.
class Tracker {
 public:
  using Message = std::variant<Announce, Seek, Whole, Retain, Gone>;
  using Post = std::function<void(const std::string& engine, std::variant<Route, Withdraw, Gone> message)>;

  explicit Tracker(Post post) : post_(std::move(post)) {}

  void handle(Message message);
  std::size_t versions(Channel channel) { return channels_[channel].versions(); }

 private:
  void on(Announce announce);
  void on(const Seek& seek);
  void on(const Whole& whole);
  void on(Retain retain);
  void on(const Gone& gone);
  void answer(const Routes& routes, const std::vector<Routes::Route>& answers);
  void withdraw(Channel channel);

  Post post_;
  std::map<Channel, Routes> channels_;
  std::set<std::string> engines_;
};

}  // namespace troupe
