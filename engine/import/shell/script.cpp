#include <algorithm>
#include <cstdlib>
#include <deque>
#include <ranges>

#include <fmt/ranges.h>
#include <fnmatch.h>

#include <troupe/engine/import/shell/conditions.hpp>
#include <troupe/engine/import/shell/script.hpp>
#include <troupe/io/error.hpp>

namespace troupe::shell {
namespace {

using Kind = Command::Kind;
constexpr int max_depth = 120;
constexpr std::size_t max_assumptions = 100;

class Follower {
 public:
  Follower(const fs::path& path, const fs::path& start, const Strings& arguments,
           const std::function<bool(const Strings&)>& is_wanted)
      : source_(path.string()), is_wanted_(is_wanted) {
    variables()["@"] = arguments;
    variables()["0"] = variables()["BASH_SOURCE"] = {source_};
    variables()["PWD"] = {start.string()};
  }

  Invocation follow(const Command& script) {
    run(script);
    if (flow_ == Flow::exit) refuse(fmt::format("the script exits before it starts a job. It last said: {}", said_));
    return std::move(found_);
  }

 private:
  enum class Flow : std::uint8_t { onward, next_round, out_of_loop, out_of_function, exit, found };

  std::map<std::string, Strings>& variables() { return expander_.variables; }
  fs::path folder() { return expander_.text_of({{Piece::Kind::variable, true, "PWD"}}); }

  [[noreturn]] void refuse(const std::string& reason) const {
    throw InputError("{}, line {}: {}", source_, line_, reason);
  }

  void assume(const std::string& sentence) {
    Strings& all = found_.assumptions;
    if (all.size() < max_assumptions && std::ranges::count(all, sentence) == 0) all.push_back(sentence);
  }

  /// Returns whether the command succeeds.
  bool run(const Command& command) {
    if (flow_ != Flow::onward) return false;
    line_ = command.line;
    expander_.spend(0);
    if (++depth_ > max_depth) refuse("the script's functions call each other too deeply");
    const bool succeeds = run_by_kind(command);
    --depth_;
    return succeeds;
  }

  bool run_by_kind(const Command& command) {
    const std::vector<Command>& parts = command.parts;
    bool succeeds = true;
    switch (command.kind) {
      case Kind::simple:
        return run_simple(command);
      case Kind::sequence:
        for (const Command& part : parts) succeeds = run(part);
        return succeeds;
      case Kind::pipeline:
        // Only the last command's output leaves the pipe.
        for (const Command& part : parts | std::views::take(parts.size() - 1)) output_of(part);
        return run_apart(parts.back());
      case Kind::subshell:
        return run_apart(parts[0]);
      case Kind::both:
        return run_left(parts[0]) && run(parts[1]);
      case Kind::either:
        return run_left(parts[0]) || run(parts[1]);
      case Kind::negation:
        return !run(parts[0]);
      case Kind::choice:
        return run(parts[holds(parts[0]) ? 1 : 2]);
      case Kind::cases:
        return run_cases(command);
      case Kind::each:
        return run_each(command);
      case Kind::loop:
        while (holds(parts[0]) && run_round(parts[1])) {
        }
        return true;
      case Kind::function:
        functions_[expander_.text_of(command.words[0])] = parts.data();
        return true;
      case Kind::arithmetic: {
        const std::string result = expander_.arithmetic_of(command.words[0]);
        return settled(is_unknown(result) ? std::nullopt : std::optional(result != "0"));
      }
      case Kind::test: {
        Strings words;
        for (const Word& word : command.words) words.push_back(expander_.text_of(word));
        return run_test(words, true);
      }
    }
    return true;
  }

  bool holds(const Command& condition) {
    const bool was_deciding = std::exchange(is_deciding_, true), succeeds = run(condition);
    is_deciding_ = was_deciding;
    return succeeds;
  }

  /// `mkdir logs && train` goes on, while `$(probe && echo npu || echo gpu)` branches.
  bool run_left(const Command& command) { return output_ != nullptr ? holds(command) : run(command); }

  bool settled(std::optional<bool> outcome) {
    if (!outcome) assume(fmt::format("The condition in line {} cannot be decided, and counts as false.", line_));
    return outcome == true;
  }

  bool run_test(std::span<const std::string> words, bool has_patterns) {
    return settled(std::ranges::any_of(words, is_unknown) ? std::nullopt : decide(words, has_patterns, folder()));
  }

  /// Runs the command in a subshell, whose variables and exit stay its own.
  bool run_apart(const Command& command) {
    for (const auto& [name, values] : variables()) {
      for (const std::string& value : values) expander_.spend(name.size() + value.size());
    }
    std::map<std::string, Strings> before = variables();
    const bool succeeds = run(command);
    variables() = std::move(before);
    if (flow_ != Flow::found) flow_ = Flow::onward;
    return succeeds;
  }

  std::string output_of(const Command& command) {
    if (flow_ != Flow::onward) return "";
    std::string output;
    std::string* outer = std::exchange(output_, &output);
    const bool was_deciding = std::exchange(is_deciding_, false);
    run_apart(command);
    std::tie(output_, is_deciding_) = std::pair(outer, was_deciding);
    return output.erase(output.find_last_not_of('\n') + 1);
  }

  bool run_cases(const Command& command) {
    const std::string subject = expander_.text_of(command.words[0]);
    if (is_unknown(subject)) settled(std::nullopt);
    for (const Command& arm : command.parts) {
      for (const Word& pattern : arm.words) {
        if (fnmatch(expander_.text_of(pattern, true).c_str(), subject.c_str(), 0) == 0) return run(arm);
      }
    }
    return true;
  }

  bool run_each(const Command& command) {
    const Strings words = expander_.fields_of(command.words);
    for (const std::string& value : words | std::views::drop(1)) {
      // Braces and wildcards are not expanded.
      variables()[words[0]] = {value.find_first_of("{*") == std::string::npos ? value : std::string(unknown)};
      if (!run_round(command.parts[0])) break;
    }
    return true;
  }

  /// Returns whether the loop goes on.
  bool run_round(const Command& body) {
    run(body);
    const bool goes_on = flow_ == Flow::onward || flow_ == Flow::next_round;
    if (goes_on || flow_ == Flow::out_of_loop) flow_ = Flow::onward;
    return goes_on;
  }

  bool run_simple(const Command& command) {
    const Strings words = expander_.fields_of(command.words);
    if (words.empty() || command.is_local) {
      for (const std::string& name : words) hide(name, true);
      for (const Assignment& assignment : command.assignments) {
        if (command.is_local) hide(assignment.name, false);
        expander_.assign(assignment);
      }
      return true;
    }
    if (flow_ != Flow::onward) return false;
    const Strings arguments(words.begin() + 1, words.end());
    if (const auto function = functions_.find(words[0]); function != functions_.end())
      return call(*function->second, arguments);
    const auto print = [&](const std::string& text) {
      if (output_ != nullptr && !command.redirects_output) *output_ += text;
    };
    if (const std::optional<std::string> text = text_of_builtin(words[0], arguments)) {
      print(*text + '\n');
      return true;
    }
    if (const std::optional<bool> succeeds = run_builtin(words[0], arguments)) return *succeeds;
    if (words[0] == "eval") return run(parsed(fmt::format("{}", fmt::join(arguments, " "))));
    for (std::size_t i = 0; i + 2 < words.size(); ++i) {
      const bool is_shell = fs::path(words[i]).filename() == "bash" || words[i] == "sh";
      if (is_shell && (words[i + 1] == "-c" || words[i + 1] == "-lc")) return run_apart(parsed(words[i + 2]));
    }
    if (is_wanted_(words)) {
      std::tie(found_.words, found_.folder, flow_) = std::tuple(words, folder(), Flow::found);
      return true;
    }
    if (is_deciding_) {
      assume(fmt::format("The program {} in line {} was not run, and counts as failed.", words[0], line_));
    } else {
      print(std::string(unknown));
    }
    return !is_deciding_;
  }

  const Command& parsed(const std::string& text) {
    expander_.spend(text.size() * sizeof(Command));
    return inner_scripts_.emplace_back(parse(text, fmt::format("the command in {}, line {}", source_, line_)));
  }

  /// Keeps the variable's value for the end of the function at hand, if there is one.
  void hide(const std::string& name, bool unsets) {
    if (hidden_.empty()) return;
    hidden_.back().emplace(name, expander_.lookup(name, "@"));
    if (unsets) variables()[name].clear();
  }

  bool call(const Command& body, const Strings& arguments) {
    hidden_.push_back({{"@", std::exchange(variables()["@"], arguments)}});
    bool succeeds = run(body);
    if (flow_ == Flow::out_of_function) std::tie(flow_, succeeds) = std::pair(Flow::onward, returns_success_);
    for (auto& [name, values] : hidden_.back()) variables()[name] = std::move(values);
    hidden_.pop_back();
    return succeeds;
  }

  std::optional<std::string> text_of_builtin(const std::string& name, const Strings& arguments) {
    if (name == "echo") return said_ = fmt::format("{}", fmt::join(arguments, " "));
    if (name == "pwd") return folder().string();
    if ((name != "dirname" && name != "basename") || arguments.size() != 1) return {};
    fs::path path = arguments[0];
    if (is_unknown(arguments[0])) return std::string(unknown);
    if (!path.has_filename()) path = path.parent_path();
    if (name == "basename") return path.filename().string();
    return path.has_parent_path() ? path.parent_path().string() : ".";
  }

  /// Returns whether it succeeds, or nothing if it is a program.
  std::optional<bool> run_builtin(const std::string& name, const Strings& arguments) {
    const std::string first = arguments.empty() ? "" : arguments[0];
    static const std::map<std::string, Flow> jumps{{"continue", Flow::next_round},
                                                   {"break", Flow::out_of_loop},
                                                   {"return", Flow::out_of_function},
                                                   {"exit", Flow::exit}};
    if (name == "false") return false;
    if (name == "test") return run_test(arguments, false);
    if (name == "[" && !arguments.empty()) return run_test(std::span(arguments).first(arguments.size() - 1), false);
    if (jumps.contains(name)) {
      std::tie(flow_, returns_success_) = std::pair(jumps.at(name), first.empty() || first == "0");
    } else if (name == "cd") {
      const fs::path next = (folder() / (first == "--" ? arguments.back() : first) / "").lexically_normal();
      variables()["PWD"] = {next.parent_path().string()};
    } else if (name == "shift") {
      Strings& all = variables()["@"];
      const std::size_t count = first.empty() ? 1 : std::strtoull(first.c_str(), nullptr, 10);
      all.erase(all.begin(), all.begin() + static_cast<std::ptrdiff_t>(std::min(count, all.size())));
    } else if (name == "set" && first == "--") {
      variables()["@"].assign(arguments.begin() + 1, arguments.end());
    } else if (name == "unset") {
      for (const std::string& variable : arguments) variables()[variable].clear();
    } else if (name == "let") {
      for (const std::string& expression : arguments) expander_.arithmetic_of({{.text = expression}});
    } else if (name == "read") {
      for (const std::string& variable : arguments) variables()[variable] = {std::string(unknown)};
      return !is_deciding_;
    } else if (name == "source" || name == "." || name == "pushd") {
      assume(fmt::format("The command {} in line {} was passed over, so what it sets is missing.", name, line_));
      return !is_deciding_;
    } else if (name != ":" && name != "true") {
      return {};
    }
    return true;
  }

  std::string source_;
  const std::function<bool(const Strings&)>& is_wanted_;
  Expander expander_{{[this](const Command& command) { return output_of(command); },
                      [this](const std::string& sentence) { assume(sentence); },
                      [this](const std::string& reason) { refuse(reason); }}};
  std::map<std::string, const Command*> functions_;
  /// Each function that is running has the outer values of its local variables here.
  std::vector<std::map<std::string, Strings>> hidden_;
  /// The texts of `eval` and `bash -c` stay, since they may define functions.
  std::deque<Command> inner_scripts_;
  Invocation found_;
  Flow flow_ = Flow::onward;
  std::size_t line_ = 1;
  int depth_ = 0;
  /// Whether the script branches on the command at hand.
  bool is_deciding_ = false;
  bool returns_success_ = true;
  /// Inside `$(...)`, this collects the output.
  std::string* output_ = nullptr;
  /// It is the text of the last `echo`, which says why a script exits.
  std::string said_ = "nothing";
};

}  // namespace

Invocation follow_script(std::string_view text, const fs::path& path, const fs::path& folder, const Strings& arguments,
                         const std::function<bool(const Strings&)>& is_wanted) {
  return Follower(path, folder, arguments, is_wanted).follow(parse(text, path.string()));
}

}  // namespace troupe::shell
