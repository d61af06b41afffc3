#include <cstdlib>

#include <catch2/matchers/catch_matchers_string.hpp>

#include "support/models.hpp"
#include <troupe/engine/cluster/invitation.hpp>
#include <troupe/engine/cluster/network.hpp>
#include <troupe/engine/cluster/placement.hpp>
#include <troupe/engine/cluster/roster.hpp>

using namespace troupe;
using Catch::Matchers::ContainsSubstring;

namespace {

RunConfig config_of(std::int64_t ranks, std::int64_t workers, std::vector<std::string> hosts = {}) {
  RunConfig config = test::tiny_run();
  config.trainer.ranks = ranks;
  config.rollout.workers = workers;
  config.cluster.hosts = std::move(hosts);
  return config;
}

/// The last digit of each place's host, and its slot.
std::string layout_of(const RunConfig& config) {
  std::string text;
  for (const Place& place : place_on_hosts(config).places) {
    text += fmt::format("{}:{}/{} ", place.host.back(), place.slot, place.slots);
  }
  return text;
}

std::optional<SchedulerTask> task_with(const std::vector<std::pair<const char*, std::string>>& variables) {
  for (const auto& [name, value] : variables) ::setenv(name, value.c_str(), 1);
  const auto unset = std::shared_ptr<void>(nullptr, [&](void*) {
    for (const auto& [name, value] : variables) ::unsetenv(name);
  });
  return this_task();
}

}  // namespace

TEST_CASE("processes are spread evenly over the hosts, or fill each host's devices") {
  RunConfig config = config_of(2, 3, {"127.0.0.2", "me@127.0.0.3", "127.0.0.4"});
  CHECK(layout_of(config) == "2:0/2 2:1/2 3:0/2 3:1/2 4:0/1 ");
  CHECK_FALSE(place_on_hosts(config).several_hosts);
  config.cluster.devices_per_host = 4;
  CHECK(layout_of(config) == "2:0/4 2:1/4 2:2/4 2:3/4 3:0/1 ");
  CHECK_THAT(describe_placement(config, place_on_hosts(config)), ContainsSubstring("127.0.0.4: nothing"));
  config.cluster.devices_per_host = 1;
  CHECK_THROWS_WITH(place_on_hosts(config), ContainsSubstring("need 5 devices, but the cluster has 3 x 1"));
  config.cluster.colocate = true;
  CHECK(layout_of(config) == "2:0/1 3:0/1 2:0/1 3:0/1 4:0/1 ");
}

TEST_CASE("slots get whole NUMA nodes, and no core is left over") {
  const std::vector<Cores> nodes{{0, 1}, {2, 3}, {4, 5}};
  CHECK(cores_of_slot(nodes, 0, 1) == Cores{0, 1, 2, 3, 4, 5});
  CHECK(cores_of_slot(nodes, 0, 2) == Cores{0, 1});
  CHECK(cores_of_slot(nodes, 1, 2) == Cores{2, 3, 4, 5});
  for (std::size_t slot = 0; slot < 6; ++slot) CHECK(cores_of_slot(nodes, slot, 6) == nodes[slot / 2]);
}

TEST_CASE("a task is read from the variables of srun or mpirun, and a batch script is none") {
  CHECK_FALSE(task_with({{"SLURM_PROCID", "0"}, {"SLURM_NTASKS", "4"}}));
  CHECK_FALSE(task_with({{"SLURM_PROCID", "0"}, {"SLURM_STEP_ID", "4294967290"}}));
  const SchedulerTask slurm = task_with({{"SLURM_PROCID", "3"},
                                         {"SLURM_JOB_ID", "71"},
                                         {"SLURM_STEP_ID", "2"},
                                         {"SLURM_NTASKS", "9"},
                                         {"SLURM_STEP_NUM_TASKS", "4"},
                                         {"SLURM_STEP_NUM_NODES", "2"}})
                                  .value_or(SchedulerTask());
  CHECK(std::tie(slurm.job, slurm.index, slurm.count, slurm.several_hosts) == std::tuple("srun 71.2 0", 3, 4, true));
  const SchedulerTask mpi = task_with({{"SLURM_PROCID", "0"},
                                       {"SLURM_STEP_ID", "0"},
                                       {"OMPI_COMM_WORLD_RANK", "2"},
                                       {"OMPI_COMM_WORLD_SIZE", "3"},
                                       {"OMPI_COMM_WORLD_LOCAL_SIZE", "3"}})
                                .value_or(SchedulerTask());
  CHECK(std::tie(mpi.index, mpi.count, mpi.several_hosts) == std::tuple(2, 3, false));
  CHECK_THROWS_AS(task_with({{"OMPI_COMM_WORLD_RANK", "x"}, {"OMPI_COMM_WORLD_SIZE", "3"}}), InputError);
}

TEST_CASE("tasks take their places with or without one for the coordinator") {
  const RunConfig config = config_of(2, 2);
  for (const auto& [count, name] : {std::pair(5, "trainer 1"), std::pair(4, "rollout 0")}) {
    const SchedulerTask task{.index = 2, .count = count};
    CHECK(place_on_tasks(config, task).place_of(task).name() == name);
  }
  CHECK_THROWS_WITH(place_on_tasks(config, {.count = 3}), ContainsSubstring("need 4 tasks, or 5"));
}

TEST_CASE("under srun, roles go by host and local rank, and colocated pairs share a device") {
  for (const bool colocate : {false, true}) {
    for (const auto& [trainers, samplers, counts] :
         {std::tuple(16, 16, std::vector{16, 16}), {16, 16, {17, 16}}, {8, 16, {12, 12}}, {6, 2, {4, 4}}}) {
      RunConfig config = config_of(trainers, samplers);
      config.cluster.colocate = colocate;
      const int tasks = counts[0] + counts[1];
      std::map<std::string, std::pair<int, std::size_t>> devices;
      for (int host = 0; host < 2; ++host) {
        for (int local = 0; local < counts[host]; ++local) {
          // Slurm's own number for the task is that of a cyclic distribution, and does not matter.
          const SchedulerTask task = task_with({{"SLURM_PROCID", std::to_string(2 * local + host)},
                                                {"SLURM_STEP_ID", "0"},
                                                {"SLURM_NTASKS", std::to_string(tasks)},
                                                {"SLURM_NODEID", std::to_string(host)},
                                                {"SLURM_LOCALID", std::to_string(local)},
                                                {"SLURM_STEP_TASKS_PER_NODE",
                                                 counts[0] == counts[1] ? fmt::format("{}(x2)", counts[0])
                                                                        : fmt::format("{},{}", counts[0], counts[1])}})
                                         .value_or(SchedulerTask());
          const Placement placement = place_on_tasks(config, task);
          if (task.index == 0 && placement.launched == 0) continue;
          const Place place = task.index == 0 ? placement.places.front() : placement.place_of(task);
          devices[place.name()] = {host, place.slot};
        }
      }
      CAPTURE(colocate, trainers, samplers, tasks);
      std::set<std::pair<int, std::size_t>> distinct;
      for (const Place& place : places_of(config)) distinct.insert(devices.at(place.name()));
      CHECK(std::ssize(distinct) == (colocate ? std::max(trainers, samplers) : trainers + samplers));
      CHECK(std::ranges::count(distinct, 0, &std::pair<int, std::size_t>::first) == std::ssize(distinct) / 2);
      for (int rank = 0; colocate && rank < std::min(trainers, samplers); ++rank) {
        CHECK(devices.at(fmt::format("trainer {}", rank)) == devices.at(fmt::format("rollout {}", rank)));
      }
    }
  }
  RunConfig config = config_of(3, 3);
  config.cluster.colocate = true;
  CHECK_THROWS_WITH(place_on_tasks(config, {.count = 6, .local_count = 3}), ContainsSubstring("an even number"));
}

TEST_CASE("NCCL carries gradients between hosts over TCP only on a network that is trusted") {
  RunConfig config;
  ::setenv("NCCL_IB_DISABLE", "1", /*replace=*/1);
  CHECK_THROWS_WITH(confine_nccl(config, /*several_hosts=*/true), ContainsSubstring("cluster.trusted_network"));
  CHECK_NOTHROW(confine_nccl(config, /*several_hosts=*/false));
  config.cluster.trusted_network = true;
  CHECK_NOTHROW(confine_nccl(config, /*several_hosts=*/true));
  ::unsetenv("NCCL_IB_DISABLE");
}

TEST_CASE("processes with the same cores share a table, for as long as one of them has it") {
  Roster roster;
  const auto hello = [](const char* cores, int table) {
    return Hello{"rollout", 0, 0, "n1", "n1", cores, 0, /*gpus=*/8, table};
  };
  CHECK(roster.admit(hello("0-3", 10)).first_with_gpus);
  const Roster::Admission second = roster.admit(hello("0-3", 11));
  CHECK((second.core_table == 10 && !second.first_with_gpus));
  CHECK(roster.admit(hello("4-7", 12)).core_table == 12);
  roster.remove(hello("0-3", 10));
  roster.remove(hello("4-7", 12));
  CHECK(roster.admit(hello("0-3", 13)).core_table == 10);
  CHECK(roster.admit(hello("4-7", 14)).core_table == 14);
}

TEST_CASE("an invitation is private while it is posted, and an error about one does not show it") {
  const test::TempDir dir;
  const Invitation invitation{"", "127.0.0.1", 1, "0123abcd", 30};
  {
    const PostedInvitation posted(dir.path(), invitation);
    CHECK(fs::status(invitation_path(dir.path())).permissions() == (fs::perms::owner_read | fs::perms::owner_write));
    CHECK(Invitation::parse(read_file(invitation_path(dir.path())), "").secret == invitation.secret);
  }
  CHECK(fs::is_empty(dir.path()));
  const std::string text = invitation.text();
  for (std::size_t size = 0; size < text.size() - 1; ++size) {
    CHECK_THROWS_WITH(Invitation::parse(text.substr(0, size), "f"), !ContainsSubstring("0123"));
  }
  CHECK_THROWS_WITH(Invitation::parse(R"({"troupe": "0.0.1"})", "f"), ContainsSubstring("runs Troupe 0.0.1"));
}
