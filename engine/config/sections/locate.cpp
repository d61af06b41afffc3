#include <troupe/engine/config/sections/locate.hpp>
#include <troupe/io/net/hub.hpp>

namespace troupe {
namespace {

constexpr std::size_t max_word_bytes = 4096;

/// Returns the text of `word`, or null unless it is text that can be a path.
const std::string* path_in(const Json& word) {
  const auto* text = word.get_ptr<const std::string*>();
  return text != nullptr && !text->empty() && text->size() <= max_word_bytes && text->find('\0') == std::string::npos
             ? text
             : nullptr;
}

}  // namespace

void locate_file(Json& word, const fs::path& base) {
  if (const std::string* text = path_in(word)) word = resolve_path(*text, base).string();
}

void locate_folder_or_name(Json& word, const fs::path& base) {
  const std::string* text = path_in(word);
  if (text == nullptr) return;
  // A name that is left as it is must not be taken, later on, for a folder of that name in the current one.
  std::error_code unknown;
  if (!is_hub_name(*text) || fs::exists(resolve_path(*text, base), unknown) || fs::exists(*text, unknown))
    locate_file(word, base);
}

void locate_program(Json& word, const fs::path& base, std::string_view /*where*/) {
  const std::string* text = path_in(word);
  if (text != nullptr && text->find('/') != std::string::npos) locate_file(word, base);
}

void locate_command(Json& command, const fs::path& base, std::string_view where) {
  if (command.is_string()) return locate_program(command, base, where);
  if (!command.is_array() || command.empty()) return;
  locate_program(command.front(), base, where);
  if (base.empty()) return;
  for (std::size_t i = 1; i < command.size(); ++i) {
    const std::string* text = path_in(command[i]);
    std::error_code unknown;
    if (text != nullptr && !text->starts_with('/') && fs::is_regular_file(resolve_path(*text, base), unknown)) {
      locate_file(command[i], base);
    }
  }
}

}  // namespace troupe
