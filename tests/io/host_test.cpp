#include <cmath>
#include <csignal>
#include <cstdlib>
#include <thread>

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "support/files.hpp"
#include <troupe/io/error.hpp>
#include <troupe/io/files.hpp>
#include <troupe/io/hash.hpp>
#include <troupe/io/host.hpp>
#include <troupe/io/subprocess.hpp>

using namespace troupe;
using Lines = std::vector<std::string>;

namespace {

std::pair<Lines, int> finish(Subprocess& child) {
  Lines lines;
  for (;; std::this_thread::sleep_for(std::chrono::milliseconds(1))) {
    const auto status = child.status();
    std::ranges::move(child.read_lines(), std::back_inserter(lines));
    if (status) return {lines, *status};
  }
}

}  // namespace

TEST_CASE("a child gets its input, and both its outputs come as lines") {
  Subprocess child({"sh", "-c", R"(read line; printf '%s\r\n' "$line"; cat; printf last >&2; exit 3)"}, "first\n");
  child.close_input();
  CHECK(finish(child) == std::pair(Lines{"first", "last"}, 3));

  Subprocess killed({"sh", "-c", "kill -KILL $$"}, "");
  CHECK(describe_status(finish(killed).second) == "was killed by SIGKILL");
  CHECK_THROWS_WITH(Subprocess({"no-such-program"}, ""), Catch::Matchers::ContainsSubstring("cannot run no-such"));
}

TEST_CASE("a quoted word reaches a shell's command as it is") {
  for (const std::string word : {"", "a b", "it's", "$(echo no) `echo no` $HOME", "\\\"; echo no #", "*", "'''"}) {
    Subprocess child({"sh", "-c", "printf '%s\\n' " + shell_quoted(word)}, "");
    CHECK(finish(child).first == Lines{word});
  }
}

TEST_CASE("lists of cores read back") {
  for (const char* text : {"", "0", "0-3,8,10-11"}) CHECK(describe_cores(parse_cores(text)) == text);
  CHECK(parse_cores("2-4,7") == Cores{2, 3, 4, 7});
  std::size_t cores = 0;
  for (const Cores& node : numa_nodes()) cores += node.size();
  CHECK(cores == allowed_cores().size());
}

TEST_CASE("GPUs are counted as CUDA reads its list") {
  for (const auto& [list, count] : {std::pair("", 0), {"-1", 0}, {"NoDevFiles", 0}, {"3,1", 2}, {"GPU-8f,0,-1,2", 2}}) {
    ::setenv("CUDA_VISIBLE_DEVICES", list, 1);
    CHECK(visible_gpus() == count);
  }
  ::unsetenv("CUDA_VISIBLE_DEVICES");
}

TEST_CASE("a checksum is the one that Python's xxhash package gives, whatever this processor's instructions") {
  std::vector<std::byte> bytes(100003);
  for (std::size_t i = 0; i < bytes.size(); ++i) bytes[i] = static_cast<std::byte>(i * 7 % 251);
  CHECK(checksum(bytes) == 0x32a41d0ebc34d0b0);
}

TEST_CASE("a control group's limit is the lowest on the way up, in either version") {
  const test::TempDir root;
  const auto write = [&](const std::string& name, const char* text) {
    fs::create_directories((root / name).parent_path());
    write_file(root / name, text);
  };
  write("proc/self/cgroup", "4:memory:/slurm/job\n0::/job/step/task\n");
  write("sys/fs/cgroup/job/step/task/memory.max", "max\n");
  write("sys/fs/cgroup/job/step/memory.max", "3000\n");
  write("sys/fs/cgroup/job/memory.max", "2000\n");
  write("sys/fs/cgroup/other/memory.max", "1000\n");
  write("sys/fs/cgroup/job/cpu.max", "max 100000\n");
  write("sys/fs/cgroup/cpu.max", "150000 100000\n");
  write("sys/fs/cgroup/memory/slurm/job/memory.limit_in_bytes", "4000\n");
  CHECK(cgroup_limit("memory.max", root / "") == 2000);
  CHECK(cgroup_limit("cpu.max", root / "") == 1.5);
  CHECK(cgroup_limit("memory.limit_in_bytes", root / "") == 4000);
  CHECK(std::isinf(cgroup_limit("pids.max", root / "")));
}
