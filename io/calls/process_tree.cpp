#include <algorithm>
#include <array>
#include <csignal>
#include <cstdlib>
#include <fstream>
#include <sstream>
#include <thread>

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <troupe/io/calls/call.hpp>
#include <troupe/io/calls/process_tree.hpp>
#include <troupe/io/clock.hpp>
#include <troupe/io/error.hpp>
#include <troupe/io/host.hpp>
#include <troupe/io/subprocess.hpp>

namespace troupe {
namespace {

// Something has to outlive a SIGKILL to this process, and a fork of it would keep all its memory. So a shell is the
// program's parent. It is a subreaper, which makes each orphan below it its child, and it kills its children until
// none is left. The command reaches it as arguments, and is never read as code. `(:)` makes a shell reap.
constexpr const char* keeper_script = R"sh(sweep() {
  trap '' HUP INT TERM USR1
  rounds=0
  while pids=; read -r pids </proc/$$/task/$$/children; [ -n "$pids" ] && [ $((rounds += 1)) -lt 10000 ]; do
    kill -KILL $pids
    (:)
  done
}
trap 'sweep; kill -KILL 0' HUP INT TERM USR1
exec "$@" <&3 2>&4 3<&- 4>&- 5>&- &
echo $! >&5
wait $!
status=$?
sweep
exit $status)sh";

/// These are the keeper's descriptors from 0 on: nothing, stdout, nothing, stdin, stderr, and one for the program's id.
using Descriptors = std::array<int, 6>;

constexpr int start_milliseconds = 30'000;
constexpr double end_seconds = 2;
constexpr std::size_t max_error_line_bytes = 16384;
// Linux 5.9 has close_range, and the headers may be older.
constexpr long close_range_call = 436;

/// Returns a copy of the descriptor under a number that the keeper has no use for.
Descriptor out_of_the_way(const Descriptor& descriptor) {
  Descriptor moved(::fcntl(descriptor.get(), F_DUPFD_CLOEXEC, std::tuple_size_v<Descriptors>));
  if (!moved) throw Error("cannot open a descriptor: {}", last_error());
  return moved;
}

struct KeeperPipe : Pipe {
  KeeperPipe() {
    reader = out_of_the_way(reader);
    writer = out_of_the_way(writer);
  }
};

Descriptor never_blocking(Descriptor descriptor) {
  ::fcntl(descriptor.get(), F_SETFL, O_NONBLOCK);
  return descriptor;
}

/// Returns pointers into `words`, followed by a null pointer.
std::vector<char*> pointers_to(std::vector<std::string>& words) {
  std::vector<char*> pointers(words.size() + 1);
  std::ranges::transform(words, pointers.begin(), [](std::string& word) { return word.data(); });
  return pointers;
}

std::vector<std::string> environment_with(const Variables& variables) {
  std::vector<std::string> entries;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string text = *entry;
    if (!variables.contains(text.substr(0, text.find('=')))) entries.push_back(text);
  }
  for (const auto& [name, value] : variables) entries.push_back(fmt::format("{}={}", name, value));
  return entries;
}

pid_t start_keeper(std::vector<std::string> words, std::vector<std::string> entries, const Descriptors& descriptors) {
  const std::vector<char*> arguments = pointers_to(words), variables = pointers_to(entries);
  const auto prepare = [&] {
    for (int number = 1; number < NSIG; ++number) ::signal(number, SIG_DFL);
    ::prctl(PR_SET_CHILD_SUBREAPER, 1);
    for (int to = 0; to < std::ssize(descriptors); ++to) ::dup2(descriptors[to], to);
    // A library's socket that stayed open here would hide this process's death from its peers.
    ::syscall(close_range_call, descriptors.size(), ~0U, 0);
  };
  return start_child(SIGTERM, prepare, [&] { ::execve(arguments[0], arguments.data(), variables.data()); });
}

}  // namespace

std::string find_program(const std::string& name) {
  const auto runs = [](const fs::path& path) { return ::access(path.c_str(), X_OK) == 0 && !fs::is_directory(path); };
  if (name.find('/') != std::string::npos) {
    if (runs(name)) return fs::absolute(name);
    throw InputError("cannot run {}: it is missing, or not executable", name);
  }
  std::istringstream folders(environment("PATH"));
  for (std::string folder; std::getline(folders, folder, ':');) {
    if (runs(fs::path(folder) / name)) return fs::absolute(fs::path(folder) / name);
  }
  throw InputError("cannot run {}: it is not in PATH", name);
}

ProcessTree::ProcessTree(const std::vector<std::string>& command, const Variables& variables)
    : output_{max_answer_bytes}, errors_{max_error_line_bytes} {
  std::vector<std::string> words{"/bin/sh", "-c", keeper_script, "keeper", find_program(command.front())};
  words.insert(words.end(), command.begin() + 1, command.end());
  const Descriptor nothing = out_of_the_way(Descriptor(::open("/dev/null", O_RDWR | O_CLOEXEC)));
  KeeperPipe in, out, errors, id;
  keeper_ = start_keeper(
      std::move(words), environment_with(variables),
      {nothing.get(), out.writer.get(), nothing.get(), in.reader.get(), errors.writer.get(), id.writer.get()});
  if (keeper_ < 0) throw Error("cannot start {}: {}", command.front(), last_error());

  id.writer = Descriptor();
  pollfd told{id.reader.get(), POLLIN};
  int ready = ::poll(&told, 1, start_milliseconds);
  while (ready < 0 && errno == EINTR) ready = ::poll(&told, 1, start_milliseconds);
  std::array<char, 32> digits{};
  if (ready <= 0 || ::read(told.fd, digits.data(), digits.size() - 1) <= 0) {
    end();
    throw Error("cannot start {} under /bin/sh", command.front());
  }
  pid_ = std::stoi(digits.data());
  input_ = never_blocking(std::move(in.writer));
  input_reader_ = std::move(in.reader);
  output_.from = never_blocking(std::move(out.reader));
  errors_.from = never_blocking(std::move(errors.reader));
}

ProcessTree::~ProcessTree() { end(); }

// The keeper is reaped only here, so neither its id nor that of its group can have gone to another.
void ProcessTree::end() const {
  ::kill(keeper_, SIGTERM);
  ::kill(keeper_, SIGCONT);
  for (const double deadline = steady_seconds() + end_seconds; !status() && steady_seconds() < deadline;) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  ::kill(-keeper_, SIGKILL);
  ::waitpid(keeper_, nullptr, 0);
}

void ProcessTree::send(std::string_view bytes) {
  unsent_ += bytes;
  flush();
}

void ProcessTree::flush() {
  if (unsent_.empty()) return;
  unsent_.erase(0, std::max<ssize_t>(0, ::write(input_.get(), unsent_.data(), unsent_.size())));
}

std::vector<std::string> ProcessTree::Lines::read() {
  std::vector<std::string> lines;
  if (!from) return lines;
  // The buffer takes all that a pipe holds.
  std::array<char, 65536> buffer;
  const ssize_t count = ::read(from.get(), buffer.data(), buffer.size());
  for (const char letter : std::span(buffer).first(std::max<ssize_t>(count, 0))) {
    if (letter != '\n') unfinished += letter;
    if (letter == '\n' || unfinished.size() >= max_bytes) lines.push_back(std::exchange(unfinished, ""));
  }
  if (count == 0) {
    from = Descriptor();
    if (!unfinished.empty()) lines.push_back(std::exchange(unfinished, ""));
  }
  return lines;
}

void ProcessTree::watch(std::vector<pollfd>& descriptors) const {
  descriptors.push_back({output_.from.get(), POLLIN});
  descriptors.push_back({errors_.from.get(), POLLIN});
  if (!unsent_.empty()) descriptors.push_back({input_.get(), POLLOUT});
}

std::optional<int> ProcessTree::status() const {
  siginfo_t info{};
  if (::waitid(P_PID, keeper_, &info, WEXITED | WNOHANG | WNOWAIT) != 0 || info.si_pid == 0) return std::nullopt;
  if (info.si_code != CLD_EXITED) return -info.si_status;
  // A shell adds 128 to the signal that has killed its child.
  return info.si_status > 128 && info.si_status < 128 + NSIG ? 128 - info.si_status : info.si_status;
}

bool ProcessTree::is_stopped() const {
  std::string line;
  std::getline(std::ifstream(fmt::format("/proc/{}/stat", pid_)), line);
  // The state follows the name, which may hold any character.
  const auto name_end = line.rfind(") ");
  return name_end != std::string::npos && line[name_end + 2] == 'T';
}

}  // namespace troupe
