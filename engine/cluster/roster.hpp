#pragma once

#include <map>
#include <set>
#include <string>

#include <troupe/io/formats/wire.hpp>

namespace troupe {

/// A process asks to join.
struct Hello {
  std::string role;
  /// The rank is below 0 for a rollout worker beyond those of the config.
  std::int64_t rank = 0, incarnation = 0;
  std::string host, machine, cores;
  std::int64_t pid = 0, gpus = 0;
  /// This is the id of a CoreShare table that the process has made.
  std::int32_t core_table = -1;

  /// Returns the Hello of this process.
  static Hello from_here(std::string role, std::int64_t rank, std::int64_t incarnation, std::int32_t core_table);

  TROUPE_WIRE(role, rank, incarnation, host, machine, cores, pid, gpus, core_table)
};

/// Which of a job's processes share a machine, and its cores.
class Roster {
 public:
  struct Admission {
    /// This is the first table that came from a process with the same cores, unless all of those have left.
    std::int32_t core_table = -1;
    /// It is the first process that sees GPUs on its host.
    bool first_with_gpus = false;
  };

  Admission admit(const Hello& hello);
  void remove(const Hello& hello);

 private:
  struct Table {
    std::int32_t id;
    std::int64_t users = 0;
  };

  std::map<std::pair<std::string, std::string>, Table> core_tables_;
  std::set<std::string> machines_;
};

}  // namespace troupe
