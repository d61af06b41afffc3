#include <algorithm>
#include <memory>
#include <optional>
#include <utility>

#include <troupe/io/error.hpp>
#include <troupe/io/formats/json.hpp>
#include <troupe/io/formats/safetensors.hpp>
#include <troupe/io/limits.hpp>

namespace troupe {
namespace {

// This is the format's own limit.
constexpr std::uint64_t max_header_bytes = 100'000'000;
constexpr std::size_t max_rank = 32;

/// Returns the list of whole numbers that `entry` has under `key`, or else nothing. The library would convert any
/// number.
std::optional<std::vector<std::int64_t>> sizes_in(const nlohmann::json& entry, const char* key, std::size_t max_count) {
  const auto is_size = [](const nlohmann::json& size) {
    return size.is_number_unsigned() && std::in_range<std::int64_t>(size.get<std::uint64_t>());
  };
  const auto list = entry.find(key);
  if (list == entry.end() || !list->is_array() || list->size() > max_count || !std::ranges::all_of(*list, is_size)) {
    return std::nullopt;
  }
  return list->get<std::vector<std::int64_t>>();
}

bool fills(const TensorSource& tensor) {
  // Any product of a tensor's sizes must fit, even if the tensor is empty or of another type.
  std::int64_t bytes = std::max<std::int64_t>(1, static_cast<std::int64_t>(element_bytes(tensor.dtype)));
  for (const std::int64_t size : tensor.shape) {
    if (__builtin_mul_overflow(bytes, std::max<std::int64_t>(1, size), &bytes)) return false;
  }
  if (std::ranges::count(tensor.shape, 0) > 0) bytes = 0;
  return element_bytes(tensor.dtype) == 0 || std::cmp_equal(bytes, tensor.bytes);
}

/// Calls visit(index, offset, bytes) for each run of a piece of a window: in the piece, and in a window that holds it.
void each_stored_run(const TensorInfo& tensor, const Window& within, std::size_t offset, std::size_t bytes,
                     const std::function<void(std::size_t, std::size_t, std::size_t)>& visit) {
  if (tensor.part.rows == 0) return visit(0, offset, bytes);
  const std::size_t size = element_bytes(tensor.dtype);
  for_each_run(tensor.part, static_cast<std::int64_t>(offset / size), static_cast<std::int64_t>(bytes / size), within,
               within.columns, [&](std::size_t index, std::size_t place, std::size_t count) {
                 visit(index * size, place * size, count * size);
               });
}

}  // namespace

Window TensorInfo::whole() const {
  Window all{0, 1, 0, 1};
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    std::int64_t& size = axis > 0 && axis + 1 == shape.size() ? all.columns : all.rows;
    ensure(!__builtin_mul_overflow(size, shape[axis], &size), "a tensor's rows can be counted");
  }
  return all;
}

TensorSources in_memory(TensorSources tensors) {
  for (TensorSource& tensor : tensors) {
    const auto bytes = std::make_shared<std::vector<std::byte>>(tensor.bytes);
    tensor.read(0, *bytes);
    tensor.read = [bytes](std::size_t offset, std::span<std::byte> out) {
      std::copy_n(bytes->data() + offset, out.size(), out.data());
    };
  }
  return tensors;
}

TensorSource window_of(const TensorSource& tensor, const Window& window) {
  if (window == tensor.window()) return tensor;
  const TensorInfo info{tensor.name, tensor.dtype, tensor.shape, window.elements() * element_bytes(tensor.dtype),
                        window};
  return {info, [info, within = tensor.window(), read = tensor.read](std::size_t offset, std::span<std::byte> out) {
            each_stored_run(info, within, offset, out.size(),
                            [&](std::size_t index, std::size_t place, std::size_t bytes) {
                              read(place, out.subspan(index, bytes));
                            });
          }};
}

std::size_t element_bytes(std::string_view dtype) {
  if (dtype == "F32") return 4;
  return dtype == "BF16" || dtype == "F16" ? 2 : 0;
}

std::map<std::string, TensorSource> open_safetensors(const fs::path& path) {
  const auto file = std::make_shared<File>(path, File::Mode::read);
  const auto damaged = [&](const std::string& why) {
    return InputError("{} is not a whole safetensors file: {}. Copy or download it again", path.string(), why);
  };
  std::uint64_t header_bytes = 0;
  file->read_at(0, std::as_writable_bytes(std::span(&header_bytes, 1)));
  if (header_bytes > std::min(max_header_bytes, file->size() - sizeof header_bytes)) {
    throw damaged("its header does not fit (a Git LFS pointer looks like this)");
  }
  std::string text(header_bytes, ' ');
  file->read_at(sizeof header_bytes, std::as_writable_bytes(std::span(text)));
  const nlohmann::json header = parse_sorted_json(text, path.string());
  if (!header.is_object()) throw damaged("its header is not an object");
  if (header.size() - header.count("__metadata__") > max_tensors) {
    throw InputError("{} has over {} tensors. Check that it is the right file", path.string(), max_tensors);
  }

  const std::size_t data_start = sizeof header_bytes + header_bytes, data_bytes = file->size() - data_start;
  std::map<std::string, TensorSource> tensors;
  std::vector<std::pair<std::size_t, std::size_t>> places;
  for (const auto& [name, entry] : header.items()) {
    if (name == "__metadata__") continue;
    const auto shape = sizes_in(entry, "shape", max_rank), offsets = sizes_in(entry, "data_offsets", 2);
    if (!shape) throw damaged(fmt::format("the shape of tensor {} is no list of up to {} sizes", name, max_rank));
    if (!offsets || offsets->size() != 2 || !entry.contains("dtype") || !entry["dtype"].is_string()) {
      throw damaged(fmt::format("the entry of tensor {} is malformed", name));
    }
    const std::size_t begin = offsets->front(), end = offsets->back();
    if (begin > end || end > data_bytes) throw damaged(fmt::format("tensor {} lies past its end", name));
    TensorSource tensor{{name, entry["dtype"], *shape, end - begin},
                        [file, start = data_start + begin](std::size_t offset, std::span<std::byte> out) {
                          file->read_at(start + offset, out);
                        }};
    if (!fills(tensor)) throw damaged(fmt::format("the shape of tensor {} does not match its size", name));
    tensors.emplace(name, std::move(tensor));
    if (begin < end) places.emplace_back(begin, end);
  }
  // Tensors must not overlap, so that a small file cannot stand for a huge model.
  std::ranges::sort(places);
  const auto overlap = [](const auto& place, const auto& next) { return place.second > next.first; };
  if (std::ranges::adjacent_find(places, overlap) != places.end()) throw damaged("two of its tensors overlap");
  return tensors;
}

SafetensorsWriter::SafetensorsWriter(const fs::path& path, std::span<const TensorInfo> tensors)
    : file_(path, File::Mode::replace) {
  Json header{{"__metadata__", {{"format", "pt"}}}};
  std::size_t end = 0;
  // Wider types come first, so that each tensor starts on a multiple of its element's size.
  std::vector<TensorInfo> sorted(tensors.begin(), tensors.end());
  std::ranges::stable_sort(sorted, std::greater(), [](const TensorInfo& tensor) {
    return tensor.bytes / std::max<std::int64_t>(1, tensor.whole().elements());
  });
  for (const TensorInfo& tensor : sorted) {
    starts_.emplace(tensor.name, end);
    header[tensor.name] = {
        {"dtype", tensor.dtype}, {"shape", tensor.shape}, {"data_offsets", {end, end + tensor.bytes}}};
    end += tensor.bytes;
  }
  std::string text = to_text(header);
  // Readers that map the file need the data aligned.
  text.append((8 - text.size() % 8) % 8, ' ');
  const std::uint64_t header_bytes = text.size();

  file_.write(std::as_bytes(std::span(&header_bytes, 1)));
  file_.write(text);
  for (auto& [name, start] : starts_) start += sizeof header_bytes + header_bytes;
}

void SafetensorsWriter::write(const TensorInfo& tensor, std::size_t offset, std::span<const std::byte> bytes) const {
  const std::size_t start = starts_.at(tensor.name);
  each_stored_run(tensor, tensor.whole(), offset, bytes.size(),
                  [&](std::size_t index, std::size_t place, std::size_t count) {
                    file_.write_at(start + place, bytes.subspan(index, count));
                  });
}

void SafetensorsWriter::copy(std::span<const TensorSource> tensors) const {
  std::vector<std::byte> buffer(1 << 20);
  for (const TensorSource& tensor : tensors) {
    for (std::size_t offset = 0; offset < tensor.bytes; offset += buffer.size()) {
      const auto piece = std::span(buffer).first(std::min(buffer.size(), tensor.bytes - offset));
      tensor.read(offset, piece);
      write(tensor, offset, piece);
    }
  }
}

void write_safetensors(const fs::path& path, std::span<const TensorSource> tensors) {
  SafetensorsWriter file(path, std::vector<TensorInfo>(tensors.begin(), tensors.end()));
  file.copy(tensors);
  file.sync();
}

}  // namespace troupe
