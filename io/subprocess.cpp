#include <algorithm>
#include <array>
#include <csignal>
#include <cstring>

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <troupe/io/error.hpp>
#include <troupe/io/signals.hpp>
#include <troupe/io/subprocess.hpp>

namespace troupe {
namespace {

constexpr std::size_t max_line_bytes = 16384;

[[noreturn, gnu::noinline]] void become_child(pid_t parent, int death_signal, const std::function<void()>& prepare,
                                              const std::function<void()>& execute) {
  // A handler that ran here would change the parent's memory.
  for (int number = 1; number < NSIG; ++number) {
    if (::signal(number, SIG_DFL) == SIG_IGN) ::signal(number, SIG_IGN);
  }
  ::setsid();
  ::prctl(PR_SET_PDEATHSIG, death_signal);
  prepare();
  sigset_t none;
  ::sigemptyset(&none);
  ::sigprocmask(SIG_SETMASK, &none, nullptr);
  if (::getppid() == parent) execute();
  ::_exit(127);
}

}  // namespace

// A fork in mid-run would copy the page tables of the whole model, make each page fault again, and run the libraries'
// handlers in a child where other threads' locks stay held.
[[gnu::noinline]] pid_t start_child(int death_signal, const std::function<void()>& prepare,
                                    const std::function<void()>& execute) {
  // A parent that ignores SIGCHLD passes that on, and then no status could be read.
  ::signal(SIGCHLD, SIG_DFL);
  sigset_t all, before;
  ::sigfillset(&all);
  ::pthread_sigmask(SIG_SETMASK, &all, &before);
  // NOLINTNEXTLINE(bugprone-unsafe-functions): posix_spawn cannot tie the child's life to ours.
  const pid_t parent = ::getpid(), child = ::vfork();
  if (child == 0) become_child(parent, death_signal, prepare, execute);
  ::pthread_sigmask(SIG_SETMASK, &before, nullptr);
  return child;
}

Pipe::Pipe() {
  std::array<int, 2> ends{};
  if (::pipe2(ends.data(), O_CLOEXEC) != 0) throw Error("cannot make a pipe: {}", last_error());
  reader = Descriptor(ends[0]);
  writer = Descriptor(ends[1]);
}

Subprocess::Subprocess(const std::vector<std::string>& command, std::string_view input, bool ignores_stop_signals) {
  Pipe in, out, failure;
  ensure(input.size() <= PIPE_BUF && ::write(in.writer.get(), input.data(), input.size()) == std::ssize(input),
         "a child's input fits its pipe");
  std::vector<char*> arguments(command.size() + 1);
  std::ranges::transform(command, arguments.begin(), [](const auto& word) { return const_cast<char*>(word.c_str()); });
  const auto prepare = [&] {
    if (ignores_stop_signals) {
      for (const int number : stop_signals) ::signal(number, SIG_IGN);
    }
    ::signal(SIGPIPE, SIG_DFL);
    const int output = out.writer.get();
    for (const auto& [from, to] : {std::pair(in.reader.get(), 0), std::pair(output, 1), std::pair(output, 2)}) {
      ::dup2(from, to);
      ::fcntl(to, F_SETFD, 0);
    }
  };
  pid_ = start_child(SIGKILL, prepare, [&] {
    ::execvp(arguments[0], arguments.data());
    const int error = errno;
    std::ignore = ::write(failure.writer.get(), &error, sizeof error);
  });
  if (pid_ < 0) throw Error("cannot start {}: {}", command.front(), last_error());

  failure.writer = Descriptor();
  if (int error = 0; ::read(failure.reader.get(), &error, sizeof error) > 0) {
    ::waitpid(pid_, nullptr, 0);
    throw InputError("cannot run {}: {}", command.front(), std::generic_category().message(error));
  }
  input_ = std::move(in.writer);
  output_ = std::move(out.reader);
  ::fcntl(output_.get(), F_SETFL, O_NONBLOCK);
}

Subprocess::~Subprocess() {
  kill();
  ::waitpid(pid_, nullptr, 0);
}

// The child is reaped only when this object ends, so neither its id nor that of its group can have gone to another.
void Subprocess::signal(int number) const { ::kill(pid_, number); }
void Subprocess::kill() const { ::kill(-pid_, SIGKILL); }

bool Subprocess::is_stopped() const {
  siginfo_t info{};
  return ::waitid(P_PID, pid_, &info, WSTOPPED | WNOHANG | WNOWAIT) == 0 && info.si_pid != 0;
}

std::vector<std::string> Subprocess::read_lines() {
  // The status is read first, so that all that the child wrote before its end is in the pipe.
  const bool ended = status().has_value();
  std::array<char, 65536> buffer;
  const ssize_t count = ::read(output_.get(), buffer.data(), buffer.size());
  std::vector<std::string> lines;
  for (const char letter : std::span(buffer).first(std::max<ssize_t>(count, 0))) {
    if (letter != '\n') unfinished_line_ += letter;
    if (letter != '\n' && unfinished_line_.size() < max_line_bytes) continue;
    if (unfinished_line_.ends_with('\r')) unfinished_line_.pop_back();
    lines.push_back(std::exchange(unfinished_line_, ""));
  }
  if (ended && !unfinished_line_.empty()) lines.push_back(std::exchange(unfinished_line_, ""));
  return lines;
}

std::optional<int> Subprocess::status() const {
  siginfo_t info{};
  if (::waitid(P_PID, pid_, &info, WEXITED | WNOHANG | WNOWAIT) != 0 || info.si_pid == 0) return std::nullopt;
  return info.si_code == CLD_EXITED ? info.si_status : -info.si_status;
}

std::string describe_status(int status) {
  if (status >= 0) return fmt::format("ended with status {}", status);
  const char* name = ::sigabbrev_np(-status);
  return name != nullptr ? fmt::format("was killed by SIG{}", name) : fmt::format("was killed by signal {}", -status);
}

std::string shell_quoted(std::string_view text) {
  std::string quoted = "'";
  for (const char letter : text) quoted += letter == '\'' ? std::string_view(R"('\'')") : std::string_view(&letter, 1);
  return quoted + '\'';
}

}  // namespace troupe
