#include <algorithm>

#include <troupe/io/bounded_read.hpp>
#include <troupe/io/limits.hpp>
#include <troupe/io/text/jinja/limits.hpp>
#include <troupe/io/text/model_files.hpp>

namespace troupe {

ModelFiles::ModelFiles(fs::path folder) : folder_(std::move(folder)) {
  const auto read = [&](const std::string& name) {
    // A dangling link counts, so that a broken download is reported and not taken for a model without the file.
    if (std::error_code absent; !fs::exists(fs::symlink_status(folder_ / name, absent))) return;
    const std::size_t limit = name.ends_with(".jinja") ? jinja::max_template_bytes : max_json_bytes;
    files_[name] = std::make_shared<std::string>(read_bounded(folder_ / name, limit));
  };
  std::ranges::for_each(text_files, read);
  std::ranges::for_each(processor_files, read);
  std::ranges::for_each(foreign_text_files, read);
}

const std::string* ModelFiles::find(const std::string& name) const {
  const auto found = files_.find(name);
  return found == files_.end() ? nullptr : found->second.get();
}

Json ModelFiles::object(const std::string& name) const {
  const std::string* text = find(name);
  return text == nullptr ? Json::object() : parse_json_object(*text, (folder_ / name).string());
}

void ModelFiles::overlay(const ModelFiles& adapter) {
  if (adapter.find("tokenizer.json") != nullptr) {
    std::erase_if(files_, [](const auto& file) {
      return file.first != "generation_config.json" && std::ranges::count(processor_files, file.first) == 0;
    });
    folder_ = adapter.folder_;
  }
  for (const auto& [name, bytes] : adapter.files_) files_[name] = bytes;
}

}  // namespace troupe
