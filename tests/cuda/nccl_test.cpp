#include <catch2/catch_test_macros.hpp>

#include <troupe/io/host.hpp>

TEST_CASE("NCCL is told to run a GPU's communicators in the order of the host's calls") {
  CHECK(troupe::environment("NCCL_LAUNCH_ORDER_IMPLICIT") == "1");
}
