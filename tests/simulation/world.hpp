#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <random>
#include <stdexcept>
#include <vector>

#include <troupe/io/error.hpp>

/// The simulation runs a job's real scheduling, transfer and supervision on a virtual clock, with stand-ins for all
/// that computes.
namespace troupe::simulation {

using Action = std::function<void()>;

/// Throws unless an invariant holds. It is no troupe::Error, which the code under test might catch.
inline void require(bool holds, const char* invariant) {
  if (!holds) throw std::logic_error(fmt::format("broken invariant: {}", invariant));
}

struct Process {
  bool alive = true, frozen = false, cut_off = false;
  /// Whether process 0 still has its connection to this process.
  bool linked = true;
  /// These actions wait for a thaw, or for the network.
  std::deque<Action> timers, inbox, outbox;
};

class Actor {
 public:
  explicit Actor(Process& own) : process(own) {}
  Actor(const Actor&) = delete;
  Actor& operator=(const Actor&) = delete;
  virtual ~Actor() = default;

  /// Handles an error that one of the actor's actions has thrown.
  virtual void fail(const PeerError& error) { throw error; }

  Process& process;
  bool ended = false;
};

/// The clock, the network, and the only source of chance. It keeps all that it makes, as a reader's mapping keeps the
/// memory of a process that has died.
class World {
 public:
  explicit World(std::uint64_t seed) : random_(seed) {}

  double now() const { return now_; }
  double uniform(double low, double high) {
    return low + (high - low) * static_cast<double>(random_() >> 11) * 0x1p-53;
  }
  bool chance(double probability) { return uniform(0, 1) < probability; }
  std::int64_t pick(std::int64_t low, std::int64_t high) {
    return low + static_cast<std::int64_t>(random_() % static_cast<std::uint64_t>(high - low + 1));
  }

  template <class T, class... Arguments>
  T& make(Arguments&&... arguments) {
    const auto made = std::make_shared<T>(std::forward<Arguments>(arguments)...);
    kept_.push_back(made);
    return *made;
  }

  void after(double seconds, Action action);
  /// Runs `action` after `seconds`, unless the actor has ended by then.
  void timer(Actor& actor, double seconds, Action action);
  /// Delivers in order and once, while both actors have their links.
  void send(Actor& from, Actor& to, Action action);
  /// Delivers in any order, perhaps twice, and even after the sender has been replaced.
  void post(Actor& from, Actor& to, Action action);
  /// Delivers in order, and perhaps once more later on.
  void send_and_repeat(Actor& from, Actor& to, const Action& action);
  /// Runs the actions that a process has held back. Call it after a thaw, and when the network is back.
  static void release(Process& process);

  /// Runs the next event.
  void step();
  std::size_t pending() const { return events_.size(); }

  /// While this is set, some messages are held up for seconds, or duplicated.
  bool unreliable = false;

 private:
  double delay();
  void transmit(Actor& from, Actor& to, bool in_order, Action action);
  static void run(Actor& actor, const Action& action);

  std::mt19937_64 random_;
  double now_ = 0;
  std::vector<std::shared_ptr<void>> kept_;
  /// Events of the same time keep their order.
  std::multimap<double, Action> events_;
  std::map<std::pair<const Actor*, const Actor*>, double> last_arrivals_;
};

}  // namespace troupe::simulation
