#include "commands.hpp"
#include <troupe/engine/import/translation.hpp>
#include <troupe/io/error.hpp>
#include <troupe/io/terminal.hpp>

namespace troupe::cli {

int import_job(const ImportArguments& arguments) {
  const fs::path out = fs::absolute(arguments.out.empty() ? "run.json" : arguments.out).lexically_normal();
  if (!arguments.out.empty()) {
    if (fs::exists(fs::symlink_status(out))) throw InputError("{} exists. Give --out a new name", out.string());
    check_writable(out.parent_path(), "--out");
  }
  const Translation translation =
      translate(read_peer_job(arguments.job, arguments.trainer, fs::current_path()), out.parent_path());
  fmt::print(stderr, "{}", translation.account());
  if (arguments.out.empty()) {
    fmt::print("{}", translation.run_file());
    return 0;
  }
  fs::create_directories(out.parent_path());
  write_file(out, translation.run_file());
  Terminal().line(fmt::format("wrote {0}. Next, run: troupe check {0}", arguments.out));
  return 0;
}

}  // namespace troupe::cli
