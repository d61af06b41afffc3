#include <vector>

#include <troupe/engine/sources/row_store.hpp>
#include <troupe/io/formats/as_written.hpp>
#include <troupe/io/formats/wire.hpp>
#include <troupe/io/hash.hpp>

namespace troupe {
namespace {

constexpr std::size_t max_tail_bytes = std::size_t{8} << 20;

struct Record {
  std::string prompt, answer, where, source, fields, template_arguments, completion;

  TROUPE_WIRE(prompt, answer, where, source, fields, template_arguments, completion)
};

std::uint32_t shape_of(const Row& row) {
  if (row.prompt.is_string()) return 0;
  std::string names = row.template_arguments;
  for (const Json& message : row.prompt) {
    names += message["role"].get_ref<const std::string&>();
    for (const auto& member : message.get_ref<const Json::object_t&>()) names.append(1, ' ').append(member.first);
    names += '\n';
  }
  return static_cast<std::uint32_t>(text_checksum(names)) | 1U;
}

}  // namespace

RowStore::Packed::Packed(const Row& row) {
  const std::string prompt = json_as_written(row.prompt);
  bytes.reserve(prompt.size() + row.answer.size() + row.where.size() + row.source.size() + row.fields.size() + 48);
  for (const std::string* part :
       {&prompt, &row.answer, &row.where, &row.source, &row.fields, &row.template_arguments, &row.completion})
    wire::put(bytes, *part);
  const bool plain = row.source.empty() && row.fields.empty();
  checksum = text_checksum(prompt + row.completion + row.template_arguments + row.answer +
                           (plain ? "" : '\n' + row.source + '\n' + row.fields));
  outline = {static_cast<std::uint32_t>(prompt.size() + row.completion.size()), shape_of(row)};
}

void RowStore::add(const Packed& row) {
  if (tail_.size() + row.bytes.size() > max_tail_bytes) {
    try {
      if (!file_) file_ = File::nameless(folder_);
      file_->write(tail_);
    } catch (const Error& error) {
      throw Error("{}. The rows are kept there: set cluster.offload_dir to a folder with room for them", error.what());
    }
    file_bytes_ += tail_.size();
    tail_.clear();
  }
  entries_.push_back({file_bytes_ + tail_.size(), row.checksum, row.outline});
  tail_ += row.bytes;
}

Row RowStore::at(std::size_t row) const {
  const std::size_t start = entries_.at(row).offset;
  std::string bytes((row + 1 < entries_.size() ? entries_[row + 1].offset : file_bytes_ + tail_.size()) - start, '\0');
  if (file_ && start < file_bytes_) {
    file_->read_at(start, std::as_writable_bytes(std::span(bytes)));
  } else {
    tail_.copy(bytes.data(), bytes.size(), start - file_bytes_);
  }
  auto [prompt, answer, where, source, fields, arguments, completion] = wire::decode<Record>(bytes);
  return {parse_json(prompt, where), std::move(answer),    std::move(where),     std::move(source),
          std::move(fields),         std::move(arguments), std::move(completion)};
}

std::uint64_t RowStore::checksum(const Json& settings) const {
  std::vector<std::uint64_t> parts{text_checksum(to_text(settings))};
  parts.reserve(entries_.size() + 1);
  for (const Entry& entry : entries_) parts.push_back(entry.checksum);
  return troupe::checksum(std::as_bytes(std::span(parts)));
}

}  // namespace troupe
