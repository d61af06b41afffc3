// Parquet and CSV are read by a program of its own, troupe-parquet. Arrow brings over a hundred libraries, which every
// process would otherwise load at its start and keep; and a file that crashes Arrow then ends only that program.

#include <array>
#include <cerrno>
#include <csignal>
#include <utility>

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <troupe/io/error.hpp>
#include <troupe/io/formats/json.hpp>
#include <troupe/io/formats/table.hpp>
#include <troupe/io/subprocess.hpp>

namespace troupe {
namespace {

constexpr int max_silent_seconds = 600;

/// Returns the path of troupe-parquet. It lies beside this program. A program that only links the library finds it
/// where it was built, or else in PATH.
fs::path reader_program() {
  const fs::path built = TROUPE_PARQUET_PROGRAM;
  std::error_code absent;
  fs::path beside = fs::read_symlink("/proc/self/exe", absent).parent_path() / built.filename();
  if (beside.is_absolute() && fs::exists(beside, absent)) return beside;
  return fs::exists(built, absent) ? built : built.filename();
}

/// The running program, which ends with this object.
class Reader {
 public:
  explicit Reader(std::vector<std::string> command) : file_(command[1]) {
    Pipe pipe;
    output_ = std::move(pipe.reader);
    // A larger pipe lets the program work ahead. The usual size will do where this is refused.
    ::fcntl(pipe.writer.get(), F_SETPIPE_SZ, 1 << 20);
    std::vector<char*> words(command.size() + 1);
    for (std::size_t i = 0; i < command.size(); ++i) words[i] = command[i].data();
    posix_spawn_file_actions_t actions;
    ::posix_spawn_file_actions_init(&actions);
    ::posix_spawn_file_actions_adddup2(&actions, pipe.writer.get(), STDOUT_FILENO);
    const int error = ::posix_spawnp(&pid_, words[0], &actions, nullptr, words.data(), environ);
    ::posix_spawn_file_actions_destroy(&actions);
    if (error == 0) return;
    throw Error(
        "cannot run {}, which reads Parquet and CSV: {}. Keep it in the same folder as this program, or in PATH",
        command[0], std::generic_category().message(error));
  }
  Reader(const Reader&) = delete;
  Reader& operator=(const Reader&) = delete;
  ~Reader() {
    if (pid_ < 0) return;
    ::kill(pid_, SIGKILL);
    wait();
  }

  /// Appends the next piece of the program's output. Returns false at the end.
  bool read_more(std::string& text) const {
    std::array<char, 65536> buffer;
    for (pollfd ready{output_.get(), POLLIN};;) {
      const int events = ::poll(&ready, 1, max_silent_seconds * 1000);
      if (events == 0) throw Error("reading {} has stood still for {} seconds", file_, max_silent_seconds);
      const ssize_t count = events < 0 ? -1 : ::read(output_.get(), buffer.data(), buffer.size());
      if (count < 0 && errno == EINTR) continue;
      if (count < 0) throw Error("cannot read {}: {}", file_, last_error());
      text.append(buffer.data(), count);
      return count > 0;
    }
  }

  /// Waits for the program, and returns its exit status, or minus the signal that killed it.
  int wait() {
    int status = 0;
    while (::waitpid(pid_, &status, 0) < 0 && errno == EINTR) continue;
    pid_ = -1;
    return WIFSIGNALED(status) ? -WTERMSIG(status) : WEXITSTATUS(status);
  }

 private:
  std::string file_;
  pid_t pid_ = -1;
  Descriptor output_;
};

}  // namespace

void read_through_arrow(const fs::path& path, const Columns& columns, const RowVisitor& visit) {
  const std::string name = path.string();
  std::vector<std::string> command{reader_program(), name};
  if (!columns.others || is_csv(path)) command.insert(command.end(), columns.names.begin(), columns.names.end());
  Reader reader(std::move(command));
  RowPlace place{.row = 1};
  std::string text;
  for (std::size_t searched = 0; reader.read_more(text); searched = text.size()) {
    std::size_t start = 0;
    for (std::size_t end = text.find('\n', searched); end != std::string::npos; end = text.find('\n', start)) {
      const std::string_view line = std::string_view(text).substr(start, end - start);
      if (line.empty()) return;
      if (is_csv(path)) {
        if (line.starts_with('"')) throw InputError("{}", parse_json(line, name).get<std::string>());
        visit(line.substr(line.find(' ') + 1), {.line = std::strtoull(&text[start], nullptr, 10)});
        start = end + 1;
        continue;
      }
      if (!line.starts_with('{')) {
        throw InputError("{}: cannot be read as Parquet: {}. Save or download the file again",
                         place.row > 1 ? place.in(name) : name, line);
      }
      visit(line, place);
      ++place.row;
      start = end + 1;
    }
    text.erase(0, start);
    if (text.size() > max_row_bytes) {
      throw InputError("{}: longer than {} MiB. Remove its largest columns", place.in(name), max_row_bytes >> 20);
    }
  }
  const int status = reader.wait();
  const std::string ending = fmt::format("{}: troupe-parquet {}", place.in(name), describe_status(status));
  if (status == -SIGSEGV || status == -SIGABRT) throw InputError("{}. The file is probably damaged", ending);
  throw Error("{}", ending);
}

}  // namespace troupe
