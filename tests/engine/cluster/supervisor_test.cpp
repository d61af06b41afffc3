#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include <troupe/engine/cluster/supervisor.hpp>
#include <troupe/engine/config/run_config.hpp>

using namespace troupe;
using Catch::Matchers::ContainsSubstring;
using Catch::Matchers::StartsWith;

namespace {

using Lines = std::vector<std::string>;

/// Two trainers and a sampler, in seats 0 to 2.
struct Fixture : Supervisor::Post {
  Fixture() {
    supervisor.open(0);
    orders.clear();
  }

  static RunConfig settings() {
    RunConfig config;
    config.trainer.ranks = 2;
    config.cluster.max_restarts = 2;
    return config;
  }

  void start(std::size_t seat, std::int64_t incarnation) override {
    orders.push_back(fmt::format("start {} as {}", seat, incarnation));
  }
  void welcome(std::size_t seat) override { orders.push_back(fmt::format("welcome {}", seat)); }
  void dismiss(std::size_t seat, const std::string& /*why*/) override {
    orders.push_back(fmt::format("dismiss {}", seat));
  }
  void to_coordinator(const Failed& failed) override { told = failed; }
  void log(Event /*event*/) override {}

  void join(const char* role, std::int64_t rank, std::int64_t incarnation = 0) {
    supervisor.admit({role, rank, incarnation, "n1"}, 0);
    supervisor.tick(0);
  }
  void join_all() {
    for (const Place& place : placement.places) join(place.role.c_str(), place.rank);
    orders.clear();
  }
  Lines after_tick(double now) {
    supervisor.tick(now);
    return std::exchange(orders, {});
  }

  RunConfig config = settings();
  Placement placement = place_on_hosts(config);
  Supervisor supervisor{config, placement, *this};
  Lines orders;
  Failed told;
};

}  // namespace

TEST_CASE_METHOD(Fixture, "a sampler is replaced alone, its old process is refused, and the first cause ends the job") {
  join_all();
  for (std::int64_t incarnation = 0; incarnation < 2; ++incarnation) {
    const Failed lost{"rollout", 0, fmt::format("cause {}", incarnation), Failed::Kind::lost, incarnation};
    supervisor.lose(lost, 1);
    supervisor.lose(lost, 1);
    CHECK(after_tick(1) == Lines{"dismiss 2", fmt::format("start 2 as {}", incarnation + 1)});
    CHECK(told.kind == Failed::Kind::lost);
    CHECK_THROWS_WITH(join("rollout", 0, incarnation), ContainsSubstring("has been replaced"));
    join("rollout", 0, incarnation + 1);
    CHECK(after_tick(1) == Lines{"welcome 2"});
  }
  supervisor.lose({"rollout", 0, "cause 2", Failed::Kind::lost, 2}, 1);
  CHECK(told.kind == Failed::Kind::given_up);
  CHECK_THAT(told.reason, StartsWith("cause 0") && ContainsSubstring("cause 2"));
  CHECK(after_tick(2) == Lines{"dismiss 2"});
}

TEST_CASE_METHOD(Fixture, "the trainers are replaced together, as one restart, and the sampler keeps its process") {
  join_all();
  const Failed cause{"trainer", 1, "killed", Failed::Kind::lost};
  supervisor.lose(cause, 1);
  CHECK(after_tick(1) == Lines{"dismiss 1"});
  CHECK_FALSE(supervisor.restart_trainers(cause, 2));
  supervisor.open(3);
  CHECK(after_tick(3) == Lines{"dismiss 0", "start 0 as 1", "start 1 as 1", "welcome 2"});
  CHECK_FALSE(supervisor.restart_trainers(cause, 4));
  CHECK(supervisor.restart_trainers(cause, 5));
}

TEST_CASE_METHOD(Fixture,
                 "a host that has worked is tried again until the deadline, and one that never has only thrice") {
  SECTION("never") {
    for (int tries = 0; tries < 3; ++tries) {
      CHECK(told.reason.empty());
      supervisor.ended(2, tries, 255, "ssh failed", 1);
    }
    CHECK(told.kind == Failed::Kind::given_up);
    CHECK_THAT(told.reason, StartsWith("could not start rollout 0"));
  }
  SECTION("before") {
    join_all();
    supervisor.ended(2, 0, -9, "it was killed", 0);
    std::int64_t incarnation = 1;
    for (int second = 0; second <= 301; ++second) {
      REQUIRE(told.kind == Failed::Kind::lost);
      const Lines now = after_tick(second);
      if (!now.empty() && now.back().starts_with("start"))
        supervisor.ended(2, incarnation++, 255, "ssh failed", second);
    }
    CHECK((incarnation > 20 && incarnation < 40));
    CHECK(told.kind == Failed::Kind::given_up);
    CHECK_THAT(told.reason, ContainsSubstring("it was killed. Then these did not join within 300 s: rollout 0 on"));
  }
}

TEST_CASE_METHOD(Fixture, "a replacement that is silent before it joins is started again, with more time") {
  join_all();
  supervisor.lose({"rollout", 0, "killed", Failed::Kind::lost}, 1);
  after_tick(1);
  CHECK(after_tick(30).empty());
  CHECK(after_tick(32) == Lines{"dismiss 2"});
  CHECK(after_tick(33) == Lines{"start 2 as 2"});
  CHECK(after_tick(90).empty());
}

TEST_CASE_METHOD(Fixture, "each place is given once, and those who never come are named with their tasks") {
  placement.launched = 0;
  placement.task = SchedulerTask{.hosts = "n[1-2]"};
  join("trainer", 0);
  CHECK_THROWS_AS(join("trainer", 0), InputError);
  CHECK_THROWS_AS(join("trainer", 2), InputError);
  CHECK(supervisor.place(supervisor.admit({"rollout", -1}, 0)).rank == 1);
  CHECK_THROWS_AS(join("rollout", 1), InputError);
  supervisor.tick(301);
  CHECK_THAT(told.reason, ContainsSubstring("trainer 1 (task 2), rollout 0 (task 3). Of the hosts n[1-2]"));
}
