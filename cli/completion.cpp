#include "completion.hpp"

#include <fmt/ranges.h>

#include <troupe/engine/config/keys.hpp>

namespace troupe::cli {
namespace {

// Where the script offers nothing, the shell completes a file's name.
constexpr std::string_view bash_script = R"(_troupe() {{
  local word=${{COMP_WORDS[COMP_CWORD]}} offers=
  if [ "$COMP_CWORD" = 1 ]; then
    offers="{commands} --help --version"
  elif [ "${{COMP_WORDS[COMP_CWORD-1]}}" = --set ]; then
    offers="{keys}"
    compopt -o nospace 2>/dev/null
  elif [ "${{word#-}}" != "$word" ]; then
    case ${{COMP_WORDS[1]}} in
{options}    esac
  fi
  COMPREPLY=($(compgen -W "$offers" -- "$word"))
}}
complete -o default -F _troupe troupe
)";

std::vector<std::string> options_of(const CLI::App& command) {
  std::vector<std::string> names;
  for (const CLI::Option* option : command.get_options())
    std::ranges::copy(option->get_lnames(), std::back_inserter(names));
  return names;
}

}  // namespace

std::string completion_script(const CLI::App& app, const std::string& shell) {
  RunConfig config;
  std::vector<std::string> keys, commands;
  for (const Key& key : keys_of(config)) keys.push_back(fmt::format("{}=", key.name));
  std::string options;
  for (const CLI::App* command : app.get_subcommands({})) {
    const std::string& name = commands.emplace_back(command->get_name());
    const std::vector<std::string> own = options_of(*command);
    options += shell == "fish" ? fmt::format("complete -c troupe -n '__fish_seen_subcommand_from {}' -l {}\n", name,
                                             fmt::join(own, " -l "))
                               : fmt::format("      {}) offers=\"--{}\" ;;\n", name, fmt::join(own, " --"));
  }
  if (shell == "fish") {
    return fmt::format(
        "complete -c troupe -f -n __fish_use_subcommand -a '{}'\n{}complete -c troupe -l set -x -a '{}'\n",
        fmt::join(commands, " "), options, fmt::join(keys, " "));
  }
  return (shell == "zsh" ? "autoload -U +X bashcompinit && bashcompinit\n" : "") +
         fmt::format(bash_script, fmt::arg("commands", fmt::join(commands, " ")),
                     fmt::arg("keys", fmt::join(keys, " ")), fmt::arg("options", options));
}

}  // namespace troupe::cli
