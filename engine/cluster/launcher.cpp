#include <algorithm>
#include <map>
#include <thread>

#include <unistd.h>

#include <troupe/engine/cluster/launcher.hpp>
#include <troupe/engine/config/run_config.hpp>
#include <troupe/io/error.hpp>

namespace troupe {
namespace {

// By default sshd starts to drop connections when ten have not yet logged in.
constexpr int max_joining_per_host = 8;

/// A remote shell has none of the user's settings for the transports.
bool is_passed_on(std::string_view variable) {
  return std::ranges::any_of(std::array{"UCX_", "UCC_", "NCCL_"},
                             [&](const char* prefix) { return variable.starts_with(prefix); });
}

std::vector<std::string> command_line(const std::string& program, const std::string& run_file, const Place& place) {
  // The run file is there for whoever reads the list of processes. The worker does not open it.
  std::vector<std::string> words{
      program, "worker", run_file, "--role", place.role, "--rank", std::to_string(place.rank)};
  words.insert(words.end(), {"--slot", std::to_string(place.slot), std::to_string(place.slots)});
  return words;
}

}  // namespace

std::optional<Place> launched_place(const std::vector<std::string>& words) {
  if (words.size() != command_line("", "", {}).size()) return std::nullopt;
  const auto number = [&](std::size_t index) { return std::strtoll(words[index].c_str(), nullptr, 10); };
  const Place place{words[4], number(6), "", static_cast<std::size_t>(number(8)), static_cast<std::size_t>(number(9))};
  const bool is_sound = !place.role.empty() && (place.slots == 0 || place.slot < place.slots);
  return is_sound && words == command_line(words[0], words[2], place) ? std::optional(place) : std::nullopt;
}

Launcher::Launcher(const RunConfig& config, const std::vector<Place>& places, Invitation invitation, Show show)
    : config_(config),
      places_(places),
      invitation_(std::move(invitation)),
      show_(std::move(show)),
      program_(fs::read_symlink("/proc/self/exe")) {}

std::vector<std::string> Launcher::command_for(const Place& place) const {
  const bool here = is_this_host(place.host);
  const std::string program = here || config_.cluster.program.empty() ? program_ : config_.cluster.program;
  std::vector<std::string> words = command_line(program, fs::absolute(config_.source), place);
  if (here) return words;

  std::string line = "exec env";
  for (char** variable = environ; *variable != nullptr; ++variable) {
    // The same program needs the same libraries, and the wheel's command may have said there where PyTorch is.
    const bool finds_libraries = program == program_ && std::string_view(*variable).starts_with("LD_LIBRARY_PATH=");
    if (finds_libraries || is_passed_on(*variable)) line += ' ' + shell_quoted(*variable);
  }
  for (const std::string& word : words) line += ' ' + shell_quoted(word);
  std::vector<std::string> command = config_.cluster.ssh;
  command.insert(command.end(), {place.host, line});
  return command;
}

void Launcher::kill(std::size_t index) {
  unstarted_.erase(index);
  if (const auto child = children_.find(index); child != children_.end()) child->second.process.kill();
}

void Launcher::signal(int number) const {
  for (const auto& [index, child] : children_) child.process.signal(number);
}

std::vector<Launcher::End> Launcher::poll(const std::function<bool(std::size_t)>& has_joined) {
  watch_children();
  std::map<std::string, int> joining;
  for (const auto& [index, child] : children_) joining[places_[index].host] += has_joined(index) ? 0 : 1;
  for (auto next = unstarted_.begin(); next != unstarted_.end();) {
    const auto [index, incarnation] = *next++;
    const Place& place = places_[index];
    if (children_.contains(index) || (!is_this_host(place.host) && ++joining[place.host] > max_joining_per_host))
      continue;
    unstarted_.erase(index);
    invitation_.incarnation = incarnation;
    children_.try_emplace(index, incarnation, command_for(place), invitation_.text(), !is_this_host(place.host));
  }
  return std::exchange(ended_, {});
}

void Launcher::watch_children() {
  const double now = clock_.seconds();
  for (auto next = children_.begin(); next != children_.end();) {
    auto& [index, child] = *next;
    const std::optional<int> status = child.process.status();
    for (std::string& line : child.process.read_lines()) {
      // An ssh that is set to give a terminal echoes its input.
      if (line.find(invitation_.secret) != std::string::npos) continue;
      show_(places_[index], line);
      if (!line.empty()) child.last_line = std::move(line);
    }
    child.stopped_at = child.process.is_stopped() ? std::optional(child.stopped_at.value_or(now)) : std::nullopt;
    if (now - child.stopped_at.value_or(now) > invitation_.timeout_seconds) {
      child.was_frozen = true;
      child.process.kill();
    }
    if (status) ended_.push_back({index, child.incarnation, *status, describe_end(places_[index], child, *status)});
    next = status ? children_.erase(next) : std::next(next);
  }
}

bool Launcher::wait(double seconds, std::optional<std::size_t> only) {
  for (const double deadline = steady_seconds() + seconds; steady_seconds() < deadline;) {
    watch_children();
    if (only ? !children_.contains(*only) : children_.empty()) return true;
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
  return false;
}

void Launcher::hang_up() {
  for (auto& [index, child] : children_) child.process.close_input();
}

std::string Launcher::describe_end(const Place& place, const Child& child, int status) const {
  if (child.was_frozen) return fmt::format("it was frozen for {} s", invitation_.timeout_seconds);
  return fmt::format("{} {}{}", is_this_host(place.host) ? "it" : config_.cluster.ssh.front(), describe_status(status),
                     child.last_line.empty() ? "" : " after: " + child.last_line);
}

}  // namespace troupe
