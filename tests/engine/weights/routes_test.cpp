#include <algorithm>
#include <map>
#include <random>
#include <utility>

#include <catch2/catch_test_macros.hpp>

#include <troupe/engine/weights/routes.hpp>

using namespace troupe;

namespace {

Seek seek_of(int receiver, std::int64_t newer_than = -1, const std::string& machine = "a") {
  return {{std::to_string(receiver), machine}, Channel::sampler, newer_than, /*relays=*/true};
}

std::string holder_for(Routes& routes, const Seek& seek) { return routes.seek(seek).at(0).holders.at(0); }

}  // namespace

TEST_CASE("nobody serves more than two, whenever receivers ask, and a version seldom enters a host twice") {
  for (unsigned seed = 0; seed < 200; ++seed) {
    CAPTURE(seed);
    std::mt19937 random(seed);
    const int receivers = 1 + static_cast<int>(random() % 200), early = static_cast<int>(random() % (receivers + 1));
    const unsigned hosts = 1 + random() % 5;
    std::map<std::string, std::string> machines{{"source", "0"}};
    Routes routes;
    std::vector<Routes::Route> all;
    for (int i = 0; i <= receivers; ++i) {
      if (i == early) all = routes.announce({.version = 3}, {"source", "0"});
      if (i == receivers) break;
      const std::string& machine = machines[std::to_string(i)] = std::to_string(random() % hosts);
      for (const auto& route : routes.seek(seek_of(i, 2, machine))) all.push_back(route);
      if (random() % 4 == 0) routes.whole(std::to_string(random() % (i + 1)), 3);
    }
    REQUIRE(std::ssize(all) == receivers);
    std::map<std::string, int> readers{{"source", 0}}, entries;
    for (const auto& [receiver, version, holders, is_source] : all) {
      const std::string& holder = holders.at(0);
      // The holder has its own route already, so there is no cycle.
      REQUIRE(++readers.at(holder) <= 2);
      readers[receiver] = 0;
      if (machines[receiver] != machines[holder]) ++entries[machines[receiver]];
    }
    // Again only when other hosts have taken all places of its holders.
    for (const auto& [machine, count] : entries) REQUIRE(std::cmp_less_equal(count, hosts));
  }
}

TEST_CASE("receivers that wait together form a tree of logarithmic depth") {
  Routes routes;
  for (int i = 0; i < 1022; ++i) REQUIRE(routes.seek(seek_of(i)).empty());
  std::map<std::string, int> depths{{"source", 0}};
  for (const auto& route : routes.announce({}, {"source", "a"}))
    depths[route.receiver] = depths.at(route.holders.at(0)) + 1;
  CHECK(std::ranges::max_element(depths, {}, [](const auto& entry) { return entry.second; })->second == 9);
}

TEST_CASE("a late receiver reads from a peer, and one that a relay has failed from the source") {
  Routes routes;
  routes.announce({.version = 5}, {"source", "a"});
  CHECK(routes.seek(seek_of(9, 5)).empty());
  CHECK(holder_for(routes, seek_of(0)) == "source");
  routes.whole("0", 5);
  CHECK(holder_for(routes, seek_of(1)) == "0");
  CHECK(holder_for(routes, seek_of(1)) == "source");
  routes.remove("0");
  CHECK(holder_for(routes, seek_of(2)) == "1");
  CHECK(routes.announce({.version = 6}, {"source", "a"}).at(0).receiver == "9");
}

TEST_CASE("a version of several sources is offered once all have announced it, in their order") {
  Routes routes;
  routes.announce({.version = 0}, {"loader", "a"});
  CHECK(routes.seek(seek_of(0, 0)).empty());
  CHECK(routes.announce({.version = 1, .tensors = {{"z"}}}, {"third", "a"}, 2, 3).empty());
  CHECK(routes.announce({.version = 1, .tensors = {{"x"}, {"y"}}}, {"first", "a"}, 0, 3).empty());
  CHECK(holder_for(routes, seek_of(1)) == "loader");
  const auto route = routes.announce({.version = 1}, {"second", "a"}, 1, 3).at(0);
  CHECK(route.holders == std::vector<std::string>{"first", "second", "third"});
  CHECK(routes.manifest(1).tensors.at(2).name == "z");
  CHECK((routes.manifest(1).source_of(1) == 0 && routes.manifest(1).source_of(2) == 2));
}

TEST_CASE("older versions stay on offer until they are not retained, and then all their holders are named") {
  Routes routes;
  for (const std::int64_t version : {2, 4, 6}) routes.announce({.version = version}, {"source", "a"});
  Seek oldest = seek_of(0, 1);
  oldest.oldest = true;
  CHECK(routes.seek(oldest).at(0).version == 2);
  CHECK(routes.seek(seek_of(1, 1)).at(0).version == 6);
  routes.retain({Channel::sampler, 6, {4}});
  CHECK(routes.take_withdrawn() == std::map<std::int64_t, std::vector<std::string>>{{2, {"source", "0"}}});
  CHECK(routes.seek(oldest).at(0).version == 4);
}
