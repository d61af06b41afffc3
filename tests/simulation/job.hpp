#pragma once

#include <map>
#include <optional>

#include "roles.hpp"
#include <troupe/engine/cluster/supervisor.hpp>

namespace troupe::simulation {

/// One command, from its start to its end: process 0 around the real Supervisor, and the workers' processes.
class Job : public Actor, Supervisor::Post {
 public:
  explicit Job(Run& run);

  /// Injects a fault of any kind.
  void strike();
  const std::optional<Outcome>& outcome() const { return outcome_; }

 private:
  struct Worker : Process {
    Place place;
    /// This is the worker's index among the places. A sampler that a user has added has none.
    std::optional<std::size_t> index;
    std::int64_t incarnation = 0;
    std::optional<std::size_t> seat;
    Actor agent{*this};
    WorkerRole* role = nullptr;
  };

  /// A worker in process 0.
  struct Thread {
    std::int64_t incarnation = 0;
    Restarts restarts;
    CalledRole* role = nullptr;
  };

  void start(std::size_t seat, std::int64_t incarnation) override;
  void welcome(std::size_t seat) override;
  void dismiss(std::size_t seat, const std::string& why) override;
  void to_coordinator(const Failed& failed) override;
  void log(Event event) override;

  void coordinate();
  void on(const std::variant<Failed, Wished, Stopping, Outcome>& message);
  void replace(const Failed& failed);
  /// Makes the code of one of the program's roles throw or hang.
  void strike_code();
  void end(Outcome outcome);
  void tick();
  void spawn(std::optional<std::size_t> index, std::int64_t incarnation);
  void greet(Worker& worker);
  void exit(Worker& worker, int status);
  /// Suspends the worker for a while that may be longer than the timeout.
  void suspend(Worker& worker, bool Process::* condition);
  void drop_link(Worker& worker);

  Run& run_;
  World& world_;
  Placement placement_;
  Supervisor supervisor_;
  Head* head_ = nullptr;
  std::vector<Worker*> workers_;
  /// The key is the seat.
  std::map<std::size_t, Worker*> members_;
  std::map<std::pair<std::string, std::int64_t>, Thread> threads_;
  bool halted_ = false;
  std::optional<Outcome> outcome_;
};

}  // namespace troupe::simulation
